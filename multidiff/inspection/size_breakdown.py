"""Measures a file's symbols, debug information and movable code, both plain and zipped."""

from collections.abc import Sequence

from multidiff.encoding.range_slicing import slice_ranges
from multidiff.inspection.model import FileSource, SizeBreakdown
from multidiff.packages.compression import StreamCompression
from multidiff.packages.wheel import Wheel
from multidiff.runtime.formats import ar, elf
from multidiff.runtime.limits import MIB
from multidiff.runtime.ranges import Range, find_uncovered_ranges

_DEBUG_SECTIONS = (".debug", ".zdebug", ".rela.debug", ".rel.debug", ".stab", ".gdb_index", ".gnu_debugdata")
_SAMPLING_STRIDE = 32
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = MIB // 32, 6 * MIB
_MIN_PACKABLE_SAMPLE_SIZE = MIB
"""Small samples compress worse than the file, and the estimate of `pack` depends on these sizes."""
_MIN_SLICE_SIZE, _MAX_SLICE_COUNT = MIB // 128, 64


def measure_breakdown(source: FileSource, movable_ranges: Sequence[Range]) -> tuple[SizeBreakdown, SizeBreakdown]:
    """Return the plain and the zipped sizes. The latter divide `source.zipped_size` in the proportions of a sample."""
    data = source.file.map() if source.file.size else memoryview(b"")
    parts = [*_find_strippable_ranges(data), movable_ranges]
    sizes = SizeBreakdown(*(sum(byte_range.size for byte_range in ranges) for ranges in parts))
    if not any(sizes):
        return sizes, sizes
    remainder = find_uncovered_ranges((byte_range for ranges in parts for byte_range in ranges), len(data))
    compression = source.compression if source.compression.is_compressed else Wheel.default_compression
    min_sample_size = _MIN_PACKABLE_SAMPLE_SIZE if movable_ranges else _MIN_SAMPLE_SIZE
    estimates = [
        _estimate_compressed_size(data, ranges, compression, min_sample_size) for ranges in (*parts, remainder)
    ]
    scale = source.zipped_size / (sum(estimates) or 1)
    return sizes, SizeBreakdown(
        *(min(round(scale * estimate), size) for estimate, size in zip(estimates, sizes, strict=False))
    )


def _find_strippable_ranges(data: memoryview) -> tuple[list[Range], list[Range]]:
    """Return the static symbol tables with their names, and the debug sections, of an ELF file or static library."""
    symbol_ranges, debug_ranges = [], []
    for image_range in ar.list_object_ranges(data):
        image = elf.parse(data[image_range.start : image_range.end])
        sections = image.sections if image else []
        tables = {index for index, section in enumerate(sections) if section.type == elf.SHT_SYMTAB}
        tables |= {sections[index].link for index in tables}
        for index, section in enumerate(sections):
            if section.size and not section.flags & elf.SHF_ALLOC:
                byte_range = Range(image_range.start + section.offset, section.size)
                if index in tables:
                    symbol_ranges.append(byte_range)
                elif section.name.startswith(_DEBUG_SECTIONS):
                    debug_ranges.append(byte_range)
    return symbol_ranges, debug_ranges


def _estimate_compressed_size(
    data: memoryview, ranges: Sequence[Range], compression: StreamCompression, min_sample_size: int
) -> float:
    """Extrapolate from evenly spaced slices of the concatenation of `ranges`."""
    size = sum(byte_range.size for byte_range in ranges)
    if not size:
        return 0
    sample_size = min(max(size // _SAMPLING_STRIDE, min_sample_size), _MAX_SAMPLE_SIZE)
    slice_size = max(sample_size // _MAX_SLICE_COUNT, _MIN_SLICE_SIZE)
    starts = range(0, size, max(slice_size * size // sample_size, slice_size))
    slices = (part for start in starts for part in slice_ranges(ranges, Range(start, slice_size)))
    sample = b"".join(data[part.start : part.end] for part in slices)
    return compression.measure_data(sample) * size / len(sample)
