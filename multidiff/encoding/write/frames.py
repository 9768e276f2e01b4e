"""Writes the archive's zstd frames, which omit the magic number, declare their size, and may use a prefix."""

import zstandard

from multidiff.runtime.ranges import Bytes

_MAGIC = zstandard.FRAME_HEADER
_MAX_TABLE_LOG = 24


def _create_dictionary(prefix: bytes) -> zstandard.ZstdCompressionDict | None:
    return zstandard.ZstdCompressionDict(prefix, dict_type=zstandard.DICT_TYPE_RAWCONTENT) if prefix else None


def compress(data: Bytes, level: int, prefix: bytes = b"") -> bytes:
    # A level's default tables are too small for the combined size of `data` and `prefix`.
    window_log = max((len(data) + len(prefix)).bit_length(), zstandard.WINDOWLOG_MIN)
    defaults = zstandard.ZstdCompressionParameters.from_level(level, source_size=len(data) + len(prefix))
    uses_tree = defaults.strategy >= zstandard.STRATEGY_BTLAZY2
    parameters = zstandard.ZstdCompressionParameters.from_level(
        level,
        source_size=len(data) + len(prefix),
        window_log=window_log,
        hash_log=max(defaults.hash_log, min(window_log - 2, _MAX_TABLE_LOG - 2)),
        chain_log=min(window_log + 1, _MAX_TABLE_LOG + 1) if uses_tree else defaults.chain_log,
        write_content_size=True,
    )
    compressor = zstandard.ZstdCompressor(compression_params=parameters, dict_data=_create_dictionary(prefix))
    return compressor.compress(data)[len(_MAGIC) :]
