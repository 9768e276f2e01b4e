"""Assigns roles to the operands of LLVM's records. A wrong or missing pattern affects only size, never correctness.

A pattern has one letter per operand role. The letters after `*` repeat, and any other operands are literals.
"""

from typing import Any

import numpy as np

from multidiff.core.codecs.bitcode import items as layout
from multidiff.core.language import Bytes, Words, helper

LITERAL, LITERAL_TAIL = b".s"
TYPE, ATTRIBUTE_LIST, ATTRIBUTE_GROUP, BASIC_BLOCK = b"tagb"
RELATIVE_VALUE, SIGNED_VALUE, ABSOLUTE_VALUE = b"vSA"
METADATA_ID, OPTIONAL_METADATA = b"Mm"
"""`OPTIONAL_METADATA` is a metadata ID plus 1."""
SERIES, SECOND_SERIES = b"de"
"""Values that are close to the previous value in the same series."""
_TYPED_VALUE, _VERSIONED, _CALL_FLAGS = b"Vzf"
"""Respectively: a value, followed by its type if it is a forward reference; metadata, depending on the record's
version; and the optional flags of a call.
"""

# fmt: off
_PATTERNS = {
    layout.MODULE: {7: "..t.d........d..e", 8: "..t...a.......d....e", 14: "..t.A", 15: "..t.A", 12: "."},
    layout.ATTRIBUTES: {2: "*g"},
    layout.ATTRIBUTE_GROUPS: {3: "ds"},
    layout.TYPES: {8: "t", 11: ".t", 12: ".t", 18: ".*t", 20: ".*t", 21: ".*t"},
    layout.CONSTANTS: {1: "t", 7: "*A", 10: ".AA", 11: ".tA", 12: "t*tA", 22: ".", 20: "t*tA", 30: "ts", 32: "t.*tA"},
    layout.FUNCTION: {
        2: "Vv", 3: "Vt", 6: "VV", 7: "VvV", 8: "Vvv", 10: "V", 11: "bbv", 12: "tvb*Ab", 13: "a.bbtV*v",
        16: "t*Sb", 19: "ttA", 20: "Vt", 23: "tvt", 26: "V", 27: "VV", 28: "Vv", 29: "VvV", 31: "tv*b",
        34: "a.ftV*v", 35: "..mm", 38: "Vv", 39: "V", 40: "t..*.V", 41: "Vt", 43: ".t*V", 44: "VV", 45: "VV",
        46: "VVv", 55: ".*V", 56: "V", 58: "V", 59: "VV", 61: "*M", 62: "*M", 63: "*M", 64: "MMMv", 65: "*M",
    },
    layout.VALUE_NAMES: {1: "As", 2: ".s", 3: "de"},
    layout.METADATA: {
        2: "tA", 3: "*m", 5: "*m", 7: "...Mm", 10: "*M", 12: "...*m", 13: ".*m", 14: "..m", 15: "..mz",
        16: ".mm.m", 17: "..mm.mmz.z.m.m", 18: "..mm.mmz.z.m.mmmmmmmmm", 19: "..m", 20: "..mm.m.m.mm.mm.m",
        21: ".mmmm.m.m...mmmm.mmm", 22: ".mm", 23: ".mm", 24: ".mm", 25: ".mm", 26: "..mm.m",
        27: ".mmmm.m..mm.m", 28: ".mmm.m...m", 31: "..mm.mmm", 33: "...mm", 34: "...mm", 36: "A*.M", 37: ".mm",
        40: ".mmm", 46: "*M",
    },
    layout.ATTACHMENTS: {11: "d*.M"},
    layout.USE_LISTS: {1: "*d", 2: "*d"},
}
# fmt: on
_BLOCK_ID_COUNT, _CODE_COUNT, _MAX_PATTERN_LENGTH = 19, 66, 24
_CALL_HAS_FLAGS = 1 << 17
_COMPOSITE_TYPE, _USE_LIST_OF_VALUE = 18, 1


def _compile_patterns() -> tuple[np.ndarray[Any, Any], ...]:
    """Return the letters of each pattern, and for each letter the index of the next one."""
    letters = np.full((_BLOCK_ID_COUNT, _CODE_COUNT, _MAX_PATTERN_LENGTH), LITERAL_TAIL, np.uint8)
    successors = np.zeros((_BLOCK_ID_COUNT, _CODE_COUNT, _MAX_PATTERN_LENGTH), np.uint8)
    for block, patterns in _PATTERNS.items():
        for code, pattern in patterns.items():
            prefix, _, repeated = pattern.partition("*")
            expanded = prefix + (repeated or ("s" if prefix.endswith("s") else "."))
            letters[block, code, : len(expanded)] = list(expanded.encode())
            successors[block, code, : len(expanded)] = [*range(1, len(expanded)), len(prefix)]
    return letters, successors


_LETTERS, _SUCCESSORS = _compile_patterns()


@helper
def assign_roles(block: int, items: Words, item: int, value_count: int, roles: Bytes) -> None:
    """Write the role of each operand of a record to `roles`, which is parallel to `items`."""
    code, count, first = items[item + layout.CODE], items[item + layout.COUNT], item + layout.OPERANDS
    if items[item + layout.ID] < layout.UNABBREVIATED or not (0 <= block < _BLOCK_ID_COUNT and 0 <= code < _CODE_COUNT):
        block = code = 0
    # The attachments of a function itself have no instruction ID.
    letter_index = 1 if block == layout.ATTACHMENTS and count % 2 == 0 else 0
    type_follows = False
    for operand in range(first, first + count):
        if type_follows:
            roles[operand], type_follows = TYPE, False
            continue
        if _LETTERS[block, code, letter_index] == _CALL_FLAGS and not items[operand - 1] & _CALL_HAS_FLAGS:
            letter_index += 1
        letter = _LETTERS[block, code, letter_index]
        letter_index = _SUCCESSORS[block, code, letter_index]
        is_last = operand == first + count - 1
        if letter == _TYPED_VALUE:
            letter, type_follows = RELATIVE_VALUE, not 0 < items[operand] <= value_count
        elif letter == _VERSIONED:
            letter = OPTIONAL_METADATA if items[first] & (4 if code == _COMPOSITE_TYPE else 2) else LITERAL
        elif letter == _CALL_FLAGS or (letter == SIGNED_VALUE and is_last):
            letter = LITERAL
        elif block == layout.USE_LISTS and is_last:
            letter = ABSOLUTE_VALUE if code == _USE_LIST_OF_VALUE else LITERAL
        roles[operand] = letter
