"""Splits a file into segments, each with one kind of content."""

import re
from collections.abc import Iterable, Iterator, Sequence

from multidiff.core.codecs.cubin.sections import CAPSULE_TYPE, INFO_TYPE, MERCURY_INFO_TYPE
from multidiff.core.codecs.instructions.front_ends.disassembler import MAXWELL
from multidiff.encoding.scan import bitcode
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.scan.identity import read_amdgpu_target, read_cubin_capability, read_ptx_target
from multidiff.encoding.segments import CODE_KINDS, Kind, Segment
from multidiff.runtime.formats import ar, elf
from multidiff.runtime.ranges import Range
from multidiff.runtime.targets import amd

_MAXWELL_AND_PASCAL = range(50, 70)
_KIND_OF_GENERATION = {8: Kind.GFX8, 9: Kind.GFX8, 10: Kind.GFX10, 11: Kind.GFX11, 12: Kind.GFX12, 13: Kind.GFX12}
_KIND_OF_MACHINE = {elf.EM_X86_64: Kind.X86_64, elf.EM_AARCH64: Kind.AARCH64}
_KIND_OF_FOREIGN_MACHINE = {"x86_64": Kind.X86_64, "aarch64": Kind.AARCH64}
_SHT_MERCURY_RELA, _SHT_MERCURY_SYMTAB = 0x70000082, 0x70000085
_INFO_OF_WHOLE_CUBIN = (".nv.info", ".nv.merc.nv.info")
_TABLE_OF_TYPE = {
    elf.SHT_SYMTAB: Kind.SYMBOLS,
    elf.SHT_DYNSYM: Kind.DYNAMIC_SYMBOLS,
    elf.SHT_RELA: Kind.RELA,
    elf.SHT_REL: Kind.REL,
    elf.SHT_HASH: Kind.SYSV_HASH,
    elf.SHT_GNU_HASH: Kind.GNU_HASH,
}
_CUBIN_KIND_OF_TYPE = {
    INFO_TYPE: Kind.FUNCTION_INFO,
    MERCURY_INFO_TYPE: Kind.MERCURY_INFO,
    CAPSULE_TYPE: Kind.MERCURY,
    _SHT_MERCURY_RELA: Kind.RELA,
    _SHT_MERCURY_SYMTAB: Kind.SYMBOLS,
}
_TABLE_OF_NAME = {
    ".eh_frame": Kind.EH_FRAME,
    ".eh_frame_hdr": Kind.EH_FRAME_HDR,
    ".debug_frame": Kind.DEBUG_FRAME,
    ".nv.merc.debug_frame": Kind.DEBUG_FRAME,
    ".debug_info": Kind.DEBUG_INFO,
    ".debug_abbrev": Kind.DEBUG_ABBREV,
    ".debug_line": Kind.DEBUG_LINE,
    ".debug_str_offsets": Kind.DEBUG_STR_OFFSETS,
    ".debug_addr": Kind.DEBUG_ADDR,
    ".debug_loc": Kind.DEBUG_LOC,
    ".debug_ranges": Kind.DEBUG_RANGES,
    ".debug_loclists": Kind.DEBUG_LOCLISTS,
    ".debug_rnglists": Kind.DEBUG_RNGLISTS,
}
_STRINGS_OF_NAME = {".strtab": Kind.SYMBOL_NAMES, ".dynstr": Kind.DYNAMIC_NAMES, ".debug_str": Kind.DEBUG_STR}
_MERGEABLE_ACROSS_PADDING = {*CODE_KINDS, Kind.NOTES, Kind.MERCURY, Kind.FUNCTION_INFO, Kind.MERCURY_INFO}
_MERGEABLE_KINDS = {*_MERGEABLE_ACROSS_PADDING, Kind.DATA, Kind.RELA, Kind.REL, Kind.NV_INFO}
_MAX_PADDING = 1024
_KERNEL_DESCRIPTOR_SIZE = 64


def find_segments(data: memoryview, foreign_reader: ForeignReader) -> list[Segment]:
    """Return segments that cover `data` exactly."""
    segments = (
        segment._replace(start=image_range.start + segment.start, image=image)
        for image, image_range in enumerate(ar.list_object_ranges(data))
        for segment in sorted(
            _find_image_segments(data[image_range.start : image_range.end], foreign_reader),
            key=lambda image_segment: image_segment.start,
        )
    )
    return _normalize_segments(segments, len(data))


def gather_segments(segments: Sequence[Segment], ranges: Sequence[Range]) -> list[Segment]:
    """Return the segments of the concatenation of `ranges`, which must be in ascending order."""
    gathered, output_offset, first_index = [], 0, 0
    for part in ranges:
        while first_index < len(segments) and segments[first_index].end <= part.start:
            first_index += 1
        for segment_index in range(first_index, len(segments)):
            segment = segments[segment_index]
            if segment.start >= part.end:
                break
            start, end = max(segment.start, part.start), min(segment.end, part.end)
            address = segment.address + start - segment.start if segment.kind in CODE_KINDS else segment.address
            gathered.append(
                segment._replace(start=output_offset + start - part.start, size=end - start, address=address)
            )
        output_offset += part.size
    return _normalize_segments(gathered, output_offset)


def _normalize_segments(segments: Iterable[Segment], size: int) -> list[Segment]:
    """Cover `size` bytes: drop overlaps, merge adjacent segments of one kind, and fill gaps with data segments."""
    normalized: list[Segment] = []
    for segment in segments:
        end = normalized[-1].end if normalized else 0
        if segment.start < end or not segment.size:
            continue
        if segment.start > end and not (normalized and _can_merge(normalized[-1], segment)):
            _append_or_merge(normalized, Segment(end, segment.start - end, Kind.DATA, segment.image))
        _append_or_merge(normalized, segment)
    end, image = (normalized[-1].end, normalized[-1].image) if normalized else (0, 0)
    if end < size:
        _append_or_merge(normalized, Segment(end, size - end, Kind.DATA, image))
    return normalized


def _append_or_merge(normalized: list[Segment], segment: Segment) -> None:
    if normalized and _can_merge(normalized[-1], segment):
        normalized[-1] = normalized[-1]._replace(size=segment.end - normalized[-1].start)
    else:
        normalized.append(segment)


def _can_merge(previous: Segment, following: Segment) -> bool:
    if (previous.kind, previous.image) != (following.kind, following.image) or following.kind not in _MERGEABLE_KINDS:
        return False
    max_padding = _MAX_PADDING if following.kind in _MERGEABLE_ACROSS_PADDING else 0
    has_matching_address = following.address - previous.address in (0, following.start - previous.start)
    return has_matching_address and following.start - previous.end <= max_padding


def _find_image_segments(data: memoryview, foreign_reader: ForeignReader) -> Iterator[Segment]:
    if image := elf.parse(data):
        yield from _find_elf_segments(image)
    elif bitcode.is_bitcode(data):
        yield from _find_bitcode_segments(data, 0)
    elif file := foreign_reader.parse(data):
        for section in file.sections:
            if section.flags & elf.SHF_EXECINSTR and file.machine in _KIND_OF_FOREIGN_MACHINE:
                yield Segment(
                    section.offset, section.size, _KIND_OF_FOREIGN_MACHINE[file.machine], address=_get_address(section)
                )
            else:
                yield from _find_bitcode_segments(data[section.offset :][: section.size], section.offset)
    elif read_ptx_target(data):
        yield Segment(0, len(data), Kind.PTX)


def _find_bitcode_segments(data: memoryview, offset: int) -> Iterator[Segment]:
    return (Segment(offset + module.start, module.size, Kind.BITCODE) for module in bitcode.find_modules(data))


def _get_address(section: elf.Section) -> int:
    return section.address if section.address < (1 << 62) else 0


def _find_elf_segments(image: elf.Elf) -> Iterator[Segment]:
    code_kind = _get_code_kind(image)
    front_end = MAXWELL if code_kind == Kind.SASS and read_cubin_capability(image) in _MAXWELL_AND_PASCAL else None
    for section_index, section in enumerate(image.sections):
        if not section.size or section.flags & elf.SHF_COMPRESSED:
            continue
        kind = code_kind if section.flags & elf.SHF_EXECINSTR else _get_section_kind(image, section_index)
        if kind != Kind.DATA:
            has_address = kind in CODE_KINDS or kind in (Kind.EH_FRAME, Kind.EH_FRAME_HDR)
            codec_context = front_end if kind == code_kind else None
            yield Segment(
                section.offset,
                section.size,
                kind,
                address=_get_address(section) * has_address,
                codec_context=codec_context,
            )
        elif section.name == ".rodata" and image.machine == elf.EM_AMDGPU and image.is_elf64_le:
            yield from _find_kernel_descriptors(image, section)
        else:
            yield from _find_bitcode_segments(image.read_section(section), section.offset)
    if image.is_elf64_le:
        yield Segment(image.section_table, len(image.sections) * elf.SECTION_ROW.size, Kind.SECTION_HEADERS)


def _get_code_kind(image: elf.Elf) -> Kind:
    if image.machine == elf.EM_AMDGPU:
        return _KIND_OF_GENERATION.get(amd.get_generation(read_amdgpu_target(image).partition(":")[0]), Kind.DATA)
    if image.machine == elf.EM_CUDA and read_cubin_capability(image) >= _MAXWELL_AND_PASCAL.start:
        return Kind.SASS
    return _KIND_OF_MACHINE.get(image.machine, Kind.DATA)


def _get_section_kind(image: elf.Elf, section_index: int) -> Kind:
    section = image.sections[section_index]
    if section.name in _STRINGS_OF_NAME:
        return _STRINGS_OF_NAME[section.name]
    if section_index == image.names_section:
        return Kind.SECTION_NAMES
    if section.type == elf.SHT_NOTE:
        return Kind.NOTES
    if not image.is_elf64_le:
        return Kind.DATA
    if image.machine == elf.EM_CUDA and section.type in _CUBIN_KIND_OF_TYPE:
        return Kind.NV_INFO if section.name in _INFO_OF_WHOLE_CUBIN else _CUBIN_KIND_OF_TYPE[section.type]
    return _TABLE_OF_TYPE.get(section.type) or _TABLE_OF_NAME.get(section.name, Kind.DATA)


def _find_kernel_descriptors(image: elf.Elf, rodata: elf.Section) -> Iterator[Segment]:
    """Yield the runs of kernel descriptors in `.rodata`, located by their `.kd` symbols."""
    for table in image.find_sections(".dynsym"):
        names = b"".join(image.read_section(section) for section in image.find_sections(".dynstr"))
        descriptor_name = re.compile(rb"[^\0]*\.kd\0")
        candidates = [
            (symbol.value, symbol.name)
            for symbol in image.read_symbols(table)
            if symbol.size == _KERNEL_DESCRIPTOR_SIZE
        ]
        runs: list[Range] = []
        for offset in sorted(
            value - rodata.address for value, name in candidates if descriptor_name.match(names, name)
        ):
            if runs and runs[-1].end == offset:
                runs[-1] = Range(runs[-1].start, runs[-1].size + _KERNEL_DESCRIPTOR_SIZE)
            else:
                runs.append(Range(offset, _KERNEL_DESCRIPTOR_SIZE))
        for run in runs:
            if run.start >= 0 and run.end <= rodata.size:
                address = _get_address(rodata) + run.start
                yield Segment(rodata.offset + run.start, run.size, Kind.KERNEL_DESCRIPTORS, address=address)
