"""Defines records and shapes, which represent instructions independently of the instruction set."""

from typing import Annotated

from multidiff.core.language import U8, U16, Bytes, Span, Struct, inlined
from multidiff.core.support.words import count_trailing_zeros, sign_extend

MAX_SHAPES = 1 << 16
SHAPE_MASK = MAX_SHAPES - 1
REGISTER_COUNT, VALUE_COUNT = 6, 2
FIELD_COUNT = REGISTER_COUNT + VALUE_COUNT
FIRST_WRITTEN = 4
"""Register fields 0 to 3 are sources, and 4 and 5 are destinations, as far as the front end can determine."""
FIRST_VALUE = REGISTER_COUNT
"""Fields 0 to 5 are the registers, and fields 6 and 7 are the values."""
MAX_PARTS = 14
MAX_LENGTH = 16
LAYOUT_SIZE = 40
"""The size of a serialized shape layout, which consists of the fields of `Shape` from `roles` onward."""

BANK_COUNT = 4
PLAIN = 1
OFFSET = 2
"""A value that tends to change by the same delta at every occurrence, such as a stack or constant-bank offset."""
ADDRESS = 3
"""An address that is absolute in the record, and relative to the instruction's end in the machine code."""
BRANCH = 4
"""A branch distance: in instructions in the record, and in bytes from the instruction's end in the machine code."""
WORD_BRANCH = 5
"""A BRANCH whose distance in the machine code is in 4-byte words."""
SCHEDULE = 6
"""NVIDIA's scheduling control bits."""
PAGE = 7
"""A 4 KiB page index: absolute in the record, and relative to the page of the instruction's last byte in the code."""
KIND_COUNT = 8
_RELOCATABLE_KINDS = (1 << OFFSET) | (1 << ADDRESS) | (1 << PAGE)
PAGE_BITS = 12

SINGLE_PASS, MIXED, THREE_PASS = range(3)
"""The model kinds: the edit script of formats 1 and 2, context mixing, and the edit script of format 3."""


class InstructionRecord(Struct):
    header: int
    """The shape ID in the low 16 bits, followed by six 8-bit registers."""
    values: int
    """Two signed 32-bit integers."""


class Shape(Struct):
    """An instruction with its fields cleared, and the bit positions of those fields."""

    template: Annotated[Span[U8], MAX_LENGTH + 8]
    """The instruction's bytes, padded so that a 64-bit load at any of them stays in bounds."""
    roles: int
    """One byte for each field: a register's bank, a value's kind, or 0 if the field is absent."""
    operation: U16
    """An opcode identifier that is shared by instructions that differ only in their modifiers."""
    length: U8
    part_count: U8
    parts: Annotated[Span[U8], 2 * MAX_PARTS]
    """Pairs of `field << 5 | width - 1` and a bit position. The parts of a field are ordered from its low bits up."""


class CodeState(Struct):
    """The shapes, records and model of a block, which its child blocks inherit."""

    shapes: Span[Shape]
    records: Span[InstructionRecord]
    """The ancestors' records, followed by those of the current block."""
    inherited_count: int
    model_kind: int
    model_bits: int
    """The base-2 logarithm of the number of entries in each of the model's tables."""
    model: Bytes


@inlined
def is_relocatable(kind: int) -> bool:
    """Return whether equal values of `kind` tend to change by the same delta at every occurrence."""
    return bool((_RELOCATABLE_KINDS >> kind) & 1)


@inlined
def hash_pair(first: int, second: int) -> int:
    """Combine two integers into one context."""
    return first * 0x3D4D51CB3D4D51 + second


@inlined
def get_role(roles: int, field: int) -> int:
    return (roles >> (8 * field)) & 0xFF


@inlined
def get_register(header: int, field: int) -> int:
    return (header >> (16 + 8 * field)) & 0xFF


@inlined
def pack_register(register: int, field: int) -> int:
    return register << (16 + 8 * field)


@inlined
def get_value(values: int, slot: int) -> int:
    return sign_extend(values >> (32 * slot), 32)


@inlined
def pack_value(value: int, slot: int) -> int:
    return (value & 0xFFFFFFFF) << (32 * slot)


@inlined
def compute_strides(previous_values: int, values: int) -> int:
    """Return `values - previous_values` for each of the two values, packed like `InstructionRecord.values`."""
    first = get_value(values, 0) - get_value(previous_values, 0)
    second = get_value(values, 1) - get_value(previous_values, 1)
    return pack_value(first, 0) | pack_value(second, 1)


@inlined
def get_register_mask(roles: int) -> int:
    """Return a mask with one bit in the byte of each register field that is present.

    Iterating over the mask with `pop_field` takes fewer branches than testing all six fields.
    """
    return (roles | (roles >> 1)) & 0x010101010101


@inlined
def pop_field(fields: int) -> tuple[int, int]:
    """Return the index of the lowest field in the mask `fields`, and the mask without that field."""
    return count_trailing_zeros(fields) >> 3, fields & (fields - 1)
