"""Selects the coding of each stream in a block, by compressed size and decoding time.

For each stored byte, LZ decodes about 10 times slower than zstd, and MIXED about 100 times slower than LZ.
"""

from collections.abc import Mapping
from typing import NamedTuple

from multidiff.core.codecs.interface import STREAMS_PER_CODEC, Codec
from multidiff.core.storage.streams import Coding
from multidiff.encoding.tuning import Tuning
from multidiff.encoding.write.stream_coding import (
    CodedStream,
    build_byte_script,
    encode_as_frame,
    encode_as_script,
    encode_as_tables,
    encode_with_model,
)
from multidiff.encoding.write.table_detection import find_tables

_PROBE_LEVEL, _FAST_LEVEL = 3, 9
_SMALL_STREAM_SIZE = 2048
"""For a stream below this size, running a coding is cheaper than estimating its result."""
_INCOMPRESSIBLE_RATIO = 0.985
_MIN_SCRIPT_COVERAGE = 0.7
# High zstd levels improve a prefixed frame more than a script, so a script must beat the probe by a clear margin.
_SCRIPT_MARGIN = 0.6
_TABLES_MARGIN = 0.97
_MIN_GENERIC_FRACTION = 0.25
"""If generic streams are less than this fraction of a block's compressed size, the block beats xz without LZ."""
_MIN_SLOW_GAIN = 0.02
_MIN_GAIN_WITH_DWARF = 0.14
"""Device code's DWARF streams are large, and using LZ for all of them would increase the decoding time by half."""
_MAX_MIXED_FRACTION = 0.12
"""Limits the total probe size of MIXED streams, as a fraction of the block's size, to bound the decoding time."""


class _SlowCoding(NamedTuple):
    coding: Coding
    min_gain: float = _MIN_SLOW_GAIN


class _ProbedStream(NamedTuple):
    stream: bytes
    parent: bytes
    probe: CodedStream

    @property
    def cost(self) -> int:
        return len(self.probe.stored)

    @property
    def is_compressible(self) -> bool:
        return len(self.stream) < _SMALL_STREAM_SIZE or self.cost <= _INCOMPRESSIBLE_RATIO * len(self.stream)


def encode_streams(
    streams: Mapping[int, bytes], parent_streams: Mapping[int, bytes], block_size: int, tuning: Tuning, is_host: bool
) -> dict[int, CodedStream]:
    probed = {key: _probe_stream(stream, parent_streams[key]) for key, stream in streams.items()}
    generic_keys = [key for key in probed if key // STREAMS_PER_CODEC == Codec.BYTES]
    slow_codings = _assign_mixed_coding(probed, block_size) if tuning.slowest_coding == Coding.MIXED else {}
    if tuning.slowest_coding == Coding.LZ:
        slow_codings = _assign_lz_coding(probed, generic_keys, is_host)

    def encode_stream(key: int, probed_stream: _ProbedStream) -> CodedStream:
        if probed_stream.cost < tuning.min_density * (len(probed_stream.stream) + len(probed_stream.parent)):
            return _encode_stream(probed_stream, None, min(tuning.zstd_level, _FAST_LEVEL))
        may_hold_tables = key in generic_keys and not tuning.is_fast
        return (_encode_with_tables if may_hold_tables else _encode_stream)(
            probed_stream, slow_codings.get(key), tuning.zstd_level
        )

    return {key: encode_stream(key, probed_stream) for key, probed_stream in probed.items()}


def _probe_stream(stream: bytes, parent: bytes) -> _ProbedStream:
    return _ProbedStream(
        stream, parent, encode_as_frame(stream, parent, _PROBE_LEVEL) if stream else CodedStream(Coding.RAW, b"")
    )


def _assign_lz_coding(
    probed: Mapping[int, _ProbedStream], generic_keys: list[int], is_host: bool
) -> dict[int, _SlowCoding]:
    """Return the streams that may use LZ. Packed libraries never decode host code at run time, and rarely DWARF."""
    codings = {}
    if is_host:
        codings = dict.fromkeys(probed, _SlowCoding(Coding.LZ))
    elif any(key // STREAMS_PER_CODEC == Codec.DWARF for key in probed):
        codings = dict.fromkeys(probed, _SlowCoding(Coding.LZ, _MIN_GAIN_WITH_DWARF))
    if sum(probed[key].cost for key in generic_keys) >= _MIN_GENERIC_FRACTION * sum(
        probed_stream.cost for probed_stream in probed.values()
    ):
        codings |= dict.fromkeys(generic_keys, _SlowCoding(Coding.LZ))
    return codings


def _assign_mixed_coding(probed: Mapping[int, _ProbedStream], block_size: int) -> dict[int, _SlowCoding]:
    codings, budget = {}, _MAX_MIXED_FRACTION * block_size + _SMALL_STREAM_SIZE
    for key, probed_stream in sorted(probed.items(), key=lambda item: item[1].cost):
        budget -= probed_stream.cost * probed_stream.is_compressible
        codings[key] = _SlowCoding(Coding.MIXED if budget >= 0 else Coding.LZ)
    return codings


def _encode_with_tables(probed: _ProbedStream, slow: _SlowCoding | None, level: int) -> CodedStream:
    tables = find_tables(probed.stream) if probed.is_compressible else None
    if tables:
        other_bytes, columns = _probe_stream(tables.other_bytes, probed.parent), _probe_stream(tables.columns, b"")
        if other_bytes.cost + columns.cost < _TABLES_MARGIN * probed.cost:
            return encode_as_tables(
                tables.layout, _encode_stream(other_bytes, slow, level), _encode_stream(columns, slow, level)
            )
    return _encode_stream(probed, slow, level)


def _encode_stream(probed: _ProbedStream, slow: _SlowCoding | None, level: int) -> CodedStream:
    stream, parent, probe = probed
    candidates = [CodedStream(Coding.RAW, stream), probe]
    if not stream or (not probed.is_compressible and not parent):
        return _select_smallest(candidates)
    if len(stream) < _SMALL_STREAM_SIZE:
        candidates += [encode_as_frame(stream, prefix, level) for prefix in {b"", parent}]
    elif script := _try_script_coding(probed, level):
        candidates.append(script)
    elif probed.is_compressible and (not slow or slow.min_gain > _MIN_SLOW_GAIN):
        candidates.append(encode_as_frame(stream, parent, level))
    fast_result = _select_smallest(candidates)
    if slow and probed.is_compressible:
        slow_result = encode_with_model(stream, parent, slow.coding)
        if len(slow_result.serialize()) < (1 - slow.min_gain) * len(fast_result.serialize()):
            return slow_result
    return fast_result


def _try_script_coding(probed: _ProbedStream, level: int) -> CodedStream | None:
    script = build_byte_script(probed.stream, probed.parent) if probed.parent else None
    if not script or len(script.corrections) < _MIN_SCRIPT_COVERAGE * len(probed.stream):
        return None
    fast_result = encode_as_script(script, _PROBE_LEVEL)
    return (
        _select_smallest([fast_result, encode_as_script(script, level)])
        if len(fast_result.stored) < _SCRIPT_MARGIN * probed.cost
        else None
    )


def _select_smallest(candidates: list[CodedStream]) -> CodedStream:
    return min(candidates, key=lambda candidate: (len(candidate.stored), candidate.coding))
