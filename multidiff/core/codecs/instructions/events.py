"""The events of an edit script, and the steps through which its structure pass drives the other two passes."""

from multidiff.core.language import I32, U8, Struct

# An event below RUN appends one record with the source's shape. Its bits identify the mispredicted fields.
AS_PREDICTED, REGISTERS_DIFFER, FIRST_VALUE_DIFFERS = 0, 1, 2
RUN, CHANGE_SHAPE, INSERT, SKIP, STEP, RETURN, JUMP_TO_ANCESTORS, JUMP_BACK = range(8, 16)
MIN_RUN_LENGTH = 5
RUN_TAIL_LENGTH = 3
"""Only this many records at the end of a run update the register lists and the last record of their shape."""

ANCESTORS, CURRENT_BLOCK = 0, 1
"""The two regions that can contain a source record. Each has separate register deltas and value deltas."""

STRUCTURE_PASS, REGISTER_PASS, VALUE_PASS = range(3)
PASS_COUNT = 3


class ScriptStep(Struct):
    """An event with its operands resolved."""

    source: I32
    """The index of the first source record. For INSERT, which has no source, it is the index of the new record."""
    length: I32
    """The number of records that the event appends, which is 0 for a cursor move."""
    event: U8
    region: U8
