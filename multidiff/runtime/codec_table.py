"""The table of codecs and the segment kinds that each accepts. The values are part of the archive format."""

from enum import IntEnum
from typing import NamedTuple


class Codec(IntEnum):
    """The codecs, in the order in which they run. Listings and `core/codecs` use their names in lower case."""

    BYTES = 0
    INSTRUCTIONS = 1
    PTX = 2
    BITCODE = 3
    ELF = 4
    DWARF = 5
    CUBIN = 6


class Kind(IntEnum):
    DATA = 0
    NOTES = 1
    MERCURY = 2
    SECTION_NAMES = 3
    SYMBOL_NAMES = 4
    DYNAMIC_NAMES = 5
    DEBUG_STR = 6
    X86_64 = 7
    GFX8 = 8
    GFX10 = 9
    GFX11 = 10
    GFX12 = 11
    SASS = 12
    PTX = 13
    BITCODE = 14
    SECTION_HEADERS = 15
    SYMBOLS = 16
    DYNAMIC_SYMBOLS = 17
    RELA = 18
    REL = 19
    GNU_HASH = 20
    SYSV_HASH = 21
    EH_FRAME = 22
    EH_FRAME_HDR = 23
    KERNEL_DESCRIPTORS = 24
    NV_INFO = 25
    DEBUG_FRAME = 26
    DEBUG_INFO = 27
    DEBUG_ABBREV = 28
    DEBUG_LINE = 29
    DEBUG_STR_OFFSETS = 30
    DEBUG_ADDR = 31
    DEBUG_LOC = 32
    DEBUG_RANGES = 33
    DEBUG_LOCLISTS = 34
    DEBUG_RNGLISTS = 35
    AARCH64 = 36
    FUNCTION_INFO = 37
    MERCURY_INFO = 38


class CodecTraits(NamedTuple):
    stream_count: int
    kinds: tuple[Kind, ...]
    uses_serializer: bool = False
    """The decoder may read bytes that it has not written yet, so its segments are zeroed first."""
    is_rare_in_gpu_libraries: bool = False
    """Only the full loader contains the decoder."""


def _list_kinds(first: Kind, last: Kind) -> tuple[Kind, ...]:
    return tuple(map(Kind, range(first, last + 1)))


CODECS = {
    Codec.BYTES: CodecTraits(5, (Kind.DATA, Kind.NOTES, *_list_kinds(Kind.SECTION_NAMES, Kind.DEBUG_STR))),
    Codec.INSTRUCTIONS: CodecTraits(4, (*_list_kinds(Kind.X86_64, Kind.SASS), Kind.AARCH64)),
    Codec.PTX: CodecTraits(2, (Kind.PTX,)),
    Codec.BITCODE: CodecTraits(13, (Kind.BITCODE,), is_rare_in_gpu_libraries=True),
    Codec.ELF: CodecTraits(13, _list_kinds(Kind.SECTION_HEADERS, Kind.DEBUG_FRAME), uses_serializer=True),
    Codec.DWARF: CodecTraits(
        15, _list_kinds(Kind.DEBUG_INFO, Kind.DEBUG_RNGLISTS), uses_serializer=True, is_rare_in_gpu_libraries=True
    ),
    Codec.CUBIN: CodecTraits(9, (Kind.MERCURY, Kind.FUNCTION_INFO, Kind.MERCURY_INFO), uses_serializer=True),
}
CODEC_NAMES = tuple(codec.name.lower() for codec in Codec)
RARE_CODECS = frozenset(codec for codec in Codec if CODECS[codec].is_rare_in_gpu_libraries)


def get_codec(kind: Kind) -> Codec:
    """Return the specialised codec for `kind`. `Codec.BYTES` can also encode any other kind."""
    codecs = [codec for codec in Codec if kind in CODECS[codec].kinds]
    if len(codecs) != 1:
        raise LookupError(f"{kind.name} must be listed under exactly one codec, not {len(codecs)}")
    return codecs[0]
