"""The ELF codec's encoder."""

from multidiff.core.codecs.elf import tables
from multidiff.core.codecs.elf.state import ElfSerializer
from multidiff.core.codecs.interface import Block
from multidiff.core.language import kernel
from multidiff.core.support.arena import Arena

IS_ENCODING = True


@kernel
def create_encoder(block: Block, scratch: Arena) -> ElfSerializer:
    return tables.create_serializer(block, scratch)


@kernel
def encode_object_file(serializer: ElfSerializer, block: Block, first: int, end: int) -> None:
    tables.code_object_file(serializer, block, block.segments[first:end])
