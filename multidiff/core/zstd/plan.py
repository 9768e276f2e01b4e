"""The encoder's decisions that, with the content and the matches, determine every byte of a block."""

from typing import Annotated

from multidiff.core.language import Bytes, Span, Struct, helper
from multidiff.core.zstd.codes import CONSTANT, DESCRIBED, FIELD_COUNT
from multidiff.core.zstd.frame import COMPRESSED, MAX_BLOCK_SIZE
from multidiff.core.zstd.sequences import get_mode

TREE = FIELD_COUNT
DESCRIPTION_COUNT = FIELD_COUNT + 1
MAX_MATCHES = MAX_BLOCK_SIZE // 3 + 1


class BlockPlan(Struct):
    start: int
    end: int
    kind: int
    is_last: bool
    literals_kind: int
    size_format: int
    modes: int
    tree_depth: int
    descriptions: Annotated[Span[Bytes], DESCRIPTION_COUNT]
    """The serialised FSE table of each field, and then the serialised Huffman tree."""


@helper
def is_described(plan: BlockPlan, part: int) -> bool:
    if part == TREE:
        return plan.literals_kind == COMPRESSED
    return get_mode(plan.modes, part) in (CONSTANT, DESCRIBED)
