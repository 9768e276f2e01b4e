"""Reads and checks an archive's envelope. The file holds a header, the index, the blocks, the index, and a header.

The first copy of the header and index survives truncation, and the second survives damage to the start of the file.
"""

from multidiff.core.checks.comparison import checksums_match
from multidiff.core.checks.crc32 import crc32
from multidiff.core.checks.sha256 import sha256
from multidiff.core.language import U32, Bytes, Struct, constant, helper, kernel
from multidiff.core.language.primitives import attempt, fail, load
from multidiff.core.storage.source import ArchiveSource, read_range
from multidiff.core.support.arena import Arena
from multidiff.core.support.failures import get_status, require, require_status
from multidiff.core.support.words import are_bytes_equal, load_word
from multidiff.runtime import limits
from multidiff.runtime.codec_table import CODECS
from multidiff.runtime.core import DAMAGED, NEWER, NOT_AN_ARCHIVE
from multidiff.runtime.schema import FORMAT_VERSION

MAGIC = constant(b"\x89MDIFF\r\n")
HEADER_SIZE = 44
SHARED_SLOTS = 1 << 30
"""The feature bit that is set if several entries were compressed together into one slot."""
KNOWN_FEATURES = (1 << len(CODECS)) - 1 | SHARED_SLOTS
"""The feature bits that this version supports. An archive sets one bit for each codec that it uses."""

_VERSION_OFFSET, _FEATURES_OFFSET, _INDEX_SIZE_OFFSET, _DIGEST_OFFSET, _CHECKSUM_OFFSET = 8, 12, 16, 24, 40
_TRUNCATED = "archive is truncated: it has {} bytes, but needs {}"
_BAD_INDEX_DIGEST = "no valid index copy: the index at offset {} fails its digest"


class Envelope(Struct):
    header: Bytes
    stored_index: Bytes
    version: int
    digest_low: int
    digest_high: int
    """The two digest words identify the archive, because the index contains the digest of every block."""


@helper
def _read_header_and_index(
    envelope: Envelope, source: ArchiveSource, header: Bytes, is_last: bool, arena: Arena
) -> None:
    require(len(header) == HEADER_SIZE, _TRUNCATED, source.size, HEADER_SIZE)
    is_valid = checksums_match(crc32(header[:_CHECKSUM_OFFSET]), load(U32, header, _CHECKSUM_OFFSET))
    header_offset = source.size - HEADER_SIZE if is_last else 0
    require(
        is_valid, "archive is truncated or has no valid index copy: bad header checksum at offset {}", header_offset
    )
    envelope.header, envelope.version = header, load(U32, header, _VERSION_OFFSET)
    version, unknown_features = envelope.version, load(U32, header, _FEATURES_OFFSET) & ~KNOWN_FEATURES
    require_status(version <= FORMAT_VERSION, NEWER, "needs a newer multidiff (format version {})", version)
    require_status(not unknown_features, NEWER, "needs a newer multidiff (unknown feature bits {})", unknown_features)
    require(version > 0, "format version {} is invalid", version)
    size = load_word(header, _INDEX_SIZE_OFFSET)
    require(0 <= size <= limits.MAX_INDEX_SIZE, "index size {} exceeds limit {}", size, limits.MAX_INDEX_SIZE)
    require(size <= source.size - HEADER_SIZE, _TRUNCATED, source.size, HEADER_SIZE + size)
    index_offset = header_offset - size if is_last else HEADER_SIZE
    envelope.stored_index = read_range(source, index_offset, size, arena)
    envelope.digest_low, envelope.digest_high, _, _ = sha256(envelope.stored_index)
    require(checksums_match(envelope.digest_low, load_word(header, _DIGEST_OFFSET)), _BAD_INDEX_DIGEST, index_offset)
    require(
        checksums_match(envelope.digest_high, load_word(header, _DIGEST_OFFSET + 8)), _BAD_INDEX_DIGEST, index_offset
    )


@kernel
def read_envelope(envelope: Envelope, source: ArchiveSource, arena: Arena) -> None:
    """Fill `envelope` from the first copy of the header and index, or from the second if the first is damaged."""
    first_header = read_range(source, 0, HEADER_SIZE, arena)
    last_header = read_range(source, max(source.size - HEADER_SIZE, 0), HEADER_SIZE, arena)
    magic_length = min(len(first_header), len(MAGIC))
    starts_with_magic = magic_length > 0 and are_bytes_equal(first_header[:magic_length], MAGIC[:magic_length])
    ends_with_magic = len(last_header) == HEADER_SIZE and are_bytes_equal(last_header[: len(MAGIC)], MAGIC)
    require_status(starts_with_magic or ends_with_magic, NOT_AN_ARCHIVE, "not a multidiff archive")
    failure = attempt(_read_header_and_index, envelope, source, first_header, False, arena)
    if get_status(failure) == DAMAGED:
        _read_header_and_index(envelope, source, last_header, True, arena)
    else:
        fail(failure)


@kernel
def check_envelope(envelope: Envelope, source: ArchiveSource, blocks_size: int, scratch: Arena) -> None:
    """Verify both copies of the header and index, and verify that the archive has exactly the expected size."""
    index_size = len(envelope.stored_index)
    trailer_offset = HEADER_SIZE + index_size + blocks_size
    expected_size = trailer_offset + index_size + HEADER_SIZE
    require(source.size >= expected_size, _TRUNCATED, source.size, expected_size)
    require(
        source.size == expected_size, "archive has trailing data: {} bytes, expected {}", source.size, expected_size
    )
    for header_offset, index_offset in ((0, HEADER_SIZE), (trailer_offset + index_size, trailer_offset)):
        is_intact = are_bytes_equal(read_range(source, header_offset, HEADER_SIZE, scratch), envelope.header)
        is_intact &= are_bytes_equal(read_range(source, index_offset, index_size, scratch), envelope.stored_index)
        require(is_intact, "the index copy at offset {} is corrupt; every member can still be extracted", index_offset)
