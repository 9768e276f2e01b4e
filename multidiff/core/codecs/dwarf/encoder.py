"""The DWARF codec's encoder."""

from multidiff.core.codecs.dwarf import sections
from multidiff.core.codecs.dwarf.state import FLAGS, DwarfSerializer
from multidiff.core.codecs.interface import Block
from multidiff.core.codecs.serializing.fields import load_field
from multidiff.core.codecs.stream_set import MAX_STREAMS, write_varint
from multidiff.core.language import Words, kernel
from multidiff.core.language.primitives import attempt, copy, fail, fill, local_span
from multidiff.core.support.arena import Arena

IS_ENCODING = True


@kernel
def create_encoder(block: Block, scratch: Arena) -> DwarfSerializer:
    return sections.create_serializer(block, scratch)


@kernel
def collect_references(serializer: DwarfSerializer, block: Block, first: int, end: int, flags: int) -> Words:
    """Return the target position of each reference, from a dry run. The encoder must know a referent before it reaches
    it.
    """
    saved_positions, abbreviation_bytes = local_span(int, MAX_STREAMS), serializer.abbreviations.bytes_read
    copy(serializer.positions, saved_positions)
    serializer.all_referents, serializer.flags = serializer.all_referents[:0], flags
    failure = attempt(sections.code_debug_info, serializer, block, block.segments[first:end])
    copy(saved_positions, serializer.positions)
    serializer.abbreviations.bytes_read = abbreviation_bytes
    last_segment = block.segments[end - 1]
    fill(serializer.covered[block.segments[first].start >> 6 : ((last_segment.start + last_segment.size) >> 6) + 1], 0)
    fail(failure)
    positions = serializer.referents[: serializer.tree.reference_count]
    for reference_index in range(len(positions)):
        positions[reference_index] = serializer.references[reference_index].unit_start + load_field(
            serializer, serializer.references[reference_index].position, 4
        )
    return positions


@kernel
def encode_object_file(serializer: DwarfSerializer, block: Block, first: int, end: int, all_referents: Words) -> None:
    serializer.all_referents = all_referents
    write_varint(serializer, FLAGS, serializer.flags)
    sections.code_object_file(serializer, block, block.segments[first:end])
