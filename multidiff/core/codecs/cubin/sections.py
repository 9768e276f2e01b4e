"""Codes a cubin's sections in order: capsules, attributes, and then Mercury attributes."""

from multidiff.core.codecs.cubin.attributes import code_attributes, code_mercury_attributes
from multidiff.core.codecs.cubin.capsules import code_capsule
from multidiff.core.codecs.cubin.state import (
    UNPARSED,
    CubinSerializer,
    count_sections,
    get_section_info,
    get_section_range,
    get_section_type,
)
from multidiff.core.codecs.interface import Block, BlockSegment, Codec, Kind
from multidiff.core.codecs.serializing.fields import code_bytes
from multidiff.core.codecs.serializing.object_file import enter_object_file
from multidiff.core.language import Span, helper
from multidiff.core.language.primitives import fill

INFO_TYPE, CAPSULE_TYPE, MERCURY_INFO_TYPE = 0x70000000, 0x70000016, 0x70000083


@helper
def _get_capsule_code_section(serializer: CubinSerializer, section_index: int) -> int:
    """Return the code section of the capsule at `section_index`, or 0 if it is no capsule or is not coded yet."""
    return (
        serializer.linked_sections[section_index] if get_section_type(serializer, section_index) == CAPSULE_TYPE else 0
    )


@helper
def _code_section(serializer: CubinSerializer, section_index: int, start: int, end: int) -> int:
    info_section = get_section_info(serializer, section_index)
    if get_section_type(serializer, section_index) == CAPSULE_TYPE:
        position = code_capsule(serializer, start, end)
        serializer.linked_sections[section_index] = (
            serializer.last_code_section if serializer.last_code_section < count_sections(serializer) else 0
        )
        return position
    if get_section_type(serializer, section_index) == MERCURY_INFO_TYPE:
        return code_mercury_attributes(serializer, start, end, _get_capsule_code_section(serializer, info_section))
    if get_section_type(serializer, info_section) != CAPSULE_TYPE:
        serializer.linked_sections[info_section] = section_index
    return code_attributes(serializer, start, end, info_section)


@helper
def _code_sections(serializer: CubinSerializer, segments: Span[BlockSegment], kind: int, expected_type: int) -> None:
    """Code the sections of `expected_type` in the segments of `kind`, in order. The bytes between them are copied."""
    section_index = 0
    for segment in segments:
        if segment.kind != kind or segment.codec != Codec.CUBIN:
            continue
        position, segment_end = segment.start, segment.start + segment.size
        while section_index < count_sections(serializer):
            start, end = (
                get_section_range(serializer, section_index)
                if get_section_type(serializer, section_index) == expected_type
                else (0, 0)
            )
            if start >= segment_end:
                break
            if position <= start < end <= segment_end:
                code_bytes(serializer, UNPARSED, position, start - position)
                position = _code_section(serializer, section_index, start, end)
            section_index += 1
        code_bytes(serializer, UNPARSED, position, segment_end - position)


@helper
def code_cubin(serializer: CubinSerializer, block: Block, segments: Span[BlockSegment]) -> None:
    enter_object_file(serializer, block, segments, Codec.CUBIN)
    serializer.image_start, serializer.headers, serializer.last_code_section = segments[0].start, serializer.data[:0], 0
    for segment in segments:
        if segment.kind == Kind.SECTION_HEADERS:
            serializer.headers = serializer.data[segment.start : segment.start + segment.size]
    fill(serializer.linked_sections[: count_sections(serializer)], 0)
    _code_sections(serializer, segments, Kind.MERCURY, CAPSULE_TYPE)
    _code_sections(serializer, segments, Kind.FUNCTION_INFO, INFO_TYPE)
    _code_sections(serializer, segments, Kind.MERCURY_INFO, MERCURY_INFO_TYPE)
