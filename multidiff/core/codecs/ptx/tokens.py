"""Defines the streams, templates and tokens of the PTX codec."""

from typing import Annotated

from multidiff.core.language import I32, Span, Struct, Words, helper, inlined
from multidiff.core.language.primitives import fill, select

LINES, TEMPLATES = range(2)
NEXT_TEMPLATE = 0
MAX_TEMPLATES = 1 << 22

# The control bytes of a template. A placeholder stands for a number of one class.
END, ESCAPE, NEW_FUNCTION, FIRST_PLACEHOLDER = 0x00, 0x01, 0x02, 0x10
NAME_CLASSES = 14
"""The numbers of these classes are the names of registers and labels."""
COUNTER, OFFSET = 14, 15
"""A `COUNTER` is a delta from the last counter, and an `OFFSET` from the last number at the same placeholder."""
CLASS_COUNT = 16
NUMBER_LIMIT = 1_000_000

# The tokens for names. Each is doubled, plus 1 if the name does not occur again in its function.
CURSOR_COUNT = 3
AFTER_CURSOR, NEAR_CURSOR, NEW_CURSOR, FAR_RANK, FAR_DELTA, FIRST_RANK = 0, CURSOR_COUNT, 2 * CURSOR_COUNT, 7, 8, 9
LIVE_CAPACITY = 1 << 15


class NameClass(Struct):
    """The state of one class of names. New names tend to ascend in a few interleaved sequences, which `cursors`
    track.
    """

    live_count: int
    far_rank: int
    cursors: Annotated[Words, CURSOR_COUNT]
    live: Annotated[Span[I32], LIVE_CAPACITY]


@inlined
def is_control_byte(byte: int) -> bool:
    return byte <= NEW_FUNCTION or 0 <= byte - FIRST_PLACEHOLDER < CLASS_COUNT


@helper
def reset_name_classes(classes: Span[NameClass]) -> None:
    for names in classes:
        names.live_count = names.far_rank = 0
        fill(names.cursors, 0)


@inlined
def add_name(names: NameClass, number: int, cursor: int, is_last_use: int) -> int:
    """Add a new name, set the cursor that predicted it to `number`, and move that cursor to the front. Return
    `number`.
    """
    cursors = names.cursors
    cursors[2] = select(cursor == 2, cursors[1], cursors[2])
    cursors[1] = select(cursor >= 1, cursors[0], cursors[1])
    cursors[0] = number
    if names.live_count < LIVE_CAPACITY:
        names.live[names.live_count] = number
        names.live_count += 1 - is_last_use
    return number
