"""Groups the sections of a large host library that predict each other, and so must be coded in one block."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from multidiff.encoding.scan.blobs import Blob
from multidiff.encoding.segments import HOST_CODE_KINDS, Kind
from multidiff.runtime.codec_table import CODECS, Codec
from multidiff.runtime.ranges import Range, find_uncovered_ranges

# In order of priority. The unwind records predict their index and the symbols' addresses and sizes. The names predict
# the symbols' name offsets and the hash tables.
_TABLE_KINDS = (
    *(Kind.SECTION_HEADERS, Kind.EH_FRAME, Kind.EH_FRAME_HDR),
    *(Kind.DYNAMIC_SYMBOLS, Kind.DYNAMIC_NAMES, Kind.GNU_HASH, Kind.SYSV_HASH, Kind.SYMBOLS, Kind.SYMBOL_NAMES),
)
_DWARF_KINDS = (*CODECS[Codec.DWARF].kinds, Kind.DEBUG_STR)

LinkedGroup: TypeAlias = list[Range]
"""Ranges of one blob that share a block. Each becomes one piece."""


class GroupLimits(NamedTuple):
    max_group_size: int
    max_dwarf_piece_size: int
    """The size limit for the pieces of DWARF sections whose total exceeds `max_group_size`."""
    min_gap_size: int
    """Ranges of a group that are less than this many bytes apart are merged."""


def find_linked_groups(blob: Blob, includes_code: bool, limits: GroupLimits) -> list[LinkedGroup]:
    """Return disjoint groups: the unwind and symbol tables, with the code if `includes_code` is set, and the DWARF.

    The result is empty unless `blob` is a single ELF file for a host.
    """
    if not blob.is_host or blob.segments[-1].image or not _list_ranges(blob, _TABLE_KINDS):
        return []
    tables = _group_tables(blob, includes_code, limits)
    return [tables, *(_subtract_ranges(group, tables, blob.size) for group in _group_dwarf(blob, limits))]


def _group_tables(blob: Blob, includes_code: bool, limits: GroupLimits) -> LinkedGroup:
    """Add the sections kind by kind, and omit each kind that would exceed `limits.max_group_size`."""
    group: LinkedGroup = []
    for kind in (*(HOST_CODE_KINDS if includes_code else ()), *_TABLE_KINDS):
        extended_group = _merge_ranges([*group, *_list_ranges(blob, [kind])], blob.size, limits.min_gap_size)
        if _sum_sizes(extended_group) <= limits.max_group_size:
            group = extended_group
    return group


def _group_dwarf(blob: Blob, limits: GroupLimits) -> list[LinkedGroup]:
    """Return one group if the DWARF fits. Otherwise return large pieces, since DWARF repeats at long distances."""
    sections = _list_ranges(blob, _DWARF_KINDS)
    whole_group = _merge_ranges(sections, blob.size, limits.min_gap_size)
    if _sum_sizes(whole_group) <= limits.max_group_size:
        return [whole_group]
    return [
        [piece]
        for section in sections
        if section.size >= limits.min_gap_size
        for piece in _split_evenly(section, limits.max_dwarf_piece_size)
    ]


def _list_ranges(blob: Blob, kinds: Collection[Kind]) -> list[Range]:
    return [Range(segment.start, segment.size) for segment in blob.segments if segment.kind in kinds]


def _sum_sizes(ranges: Iterable[Range]) -> int:
    return sum(byte_range.size for byte_range in ranges)


def _split_evenly(byte_range: Range, max_size: int) -> list[Range]:
    count = -(-byte_range.size // max_size)
    boundaries = (byte_range.start + byte_range.size * index // count for index in range(count + 1))
    return [Range(start, end - start) for start, end in itertools.pairwise(boundaries)]


def _merge_ranges(ranges: Sequence[Range], blob_size: int, min_gap_size: int) -> list[Range]:
    gaps = [gap for gap in find_uncovered_ranges(ranges, blob_size) if gap.size >= min_gap_size]
    return find_uncovered_ranges(gaps, blob_size)


def _subtract_ranges(ranges: Sequence[Range], removed_ranges: Sequence[Range], blob_size: int) -> list[Range]:
    return find_uncovered_ranges([*find_uncovered_ranges(ranges, blob_size), *removed_ranges], blob_size)
