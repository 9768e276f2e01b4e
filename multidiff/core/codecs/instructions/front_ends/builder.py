"""Shared support for front ends: extracts fields from an instruction, and interns the remaining shape.

A front end determines an instruction's length, and its `extract_fields` moves the fields into an `InstructionBuilder`.
A mistake in a front end only increases the number of shapes, because bits that are not extracted remain in the
template.
"""

from typing import Annotated

from multidiff.core.codecs.instructions.records import (
    BRANCH,
    FIELD_COUNT,
    FIRST_VALUE,
    MAX_SHAPES,
    OFFSET,
    REGISTER_COUNT,
    WORD_BRANCH,
    InstructionRecord,
    Shape,
    get_role,
    pack_register,
    pack_value,
)
from multidiff.core.language import I32, Bytes, Span, Struct, Words, helper, inlined
from multidiff.core.language.primitives import fill
from multidiff.core.support.words import (
    are_bytes_equal,
    extract_low_bits,
    hash_word,
    load_word,
    mix_hash,
    sign_extend,
    store_word,
)

_SLOT_BITS = 18


class InstructionBuilder(Struct):
    shape: Shape
    fields: Annotated[Words, FIELD_COUNT]
    widths: Annotated[Words, FIELD_COUNT]
    end_address: int
    """The address of the instruction's end."""
    end_offset: int
    """The offset of the instruction's end in its segment."""


class ShapeTable(Struct):
    count: int
    slots: Annotated[Span[I32], 1 << _SLOT_BITS]
    """An open-addressing hash table of shape IDs plus one. Zero marks an empty slot."""
    shapes: Annotated[Span[Shape], MAX_SHAPES]


@inlined
def start_instruction(builder: InstructionBuilder, code: Bytes, length: int) -> None:
    shape = builder.shape
    store_word(shape.template, 0, extract_low_bits(load_word(code, 0), 8 * length))
    store_word(shape.template, 8, extract_low_bits(load_word(code, 8), 8 * max(length - 8, 0)))
    shape.roles, shape.operation, shape.length, shape.part_count = 0, 0, length, 0
    fill(shape.parts, 0)
    fill(builder.fields, 0)
    fill(builder.widths, 0)


@inlined
def peek_bits(builder: InstructionBuilder, bit: int, width: int) -> int:
    return extract_low_bits(load_word(builder.shape.template, bit >> 3) >> (bit & 7), width)


@inlined
def _set_role(shape: Shape, field: int, role: int) -> None:
    shape.roles = (shape.roles & ~(0xFF << (8 * field))) | (role << (8 * field))


@inlined
def _add_part(builder: InstructionBuilder, field: int, bit: int, width: int) -> None:
    shape = builder.shape
    shape.parts[2 * shape.part_count], shape.parts[2 * shape.part_count + 1] = (field << 5) | (width - 1), bit
    shape.part_count += 1
    builder.widths[field] += width


@helper
def append_zero_bits(builder: InstructionBuilder, field: int, width: int) -> None:
    """Append `width` zero bits to `field`, for bits that are always zero and therefore not encoded."""
    _add_part(builder, field, 0, width)


@helper
def extract_bits(builder: InstructionBuilder, field: int, role: int, bit: int, width: int, xor_mask: int = 0) -> None:
    """Move `width` bits at `bit` from the template to the high end of `field`, XORed with `xor_mask`."""
    shape, bits = builder.shape, peek_bits(builder, bit, width) ^ xor_mask
    store_word(shape.template, bit >> 3, load_word(shape.template, bit >> 3) ^ (bits << (bit & 7)))
    _set_role(shape, field, role)
    builder.fields[field] |= bits << builder.widths[field]
    _add_part(builder, field, bit, width)


@helper
def extract_signed_bits(builder: InstructionBuilder, field: int, role: int, bit: int, width: int) -> None:
    extract_bits(builder, field, role, bit, width)
    builder.fields[field] = sign_extend(builder.fields[field], builder.widths[field])


@inlined
def convert_branch_distance(builder: InstructionBuilder, instruction_indexes: Span[I32], index: int) -> None:
    """Convert a branch distance to an instruction count, or to an OFFSET if its target is not an instruction.

    `instruction_indexes` maps each offset to the index of the instruction that starts there, or to -1.
    """
    kind = get_role(builder.shape.roles, FIRST_VALUE)
    if kind in (BRANCH, WORD_BRANCH):
        target = builder.end_offset + (builder.fields[FIRST_VALUE] << (2 * (kind == WORD_BRANCH)))
        if 0 <= target < len(instruction_indexes) and instruction_indexes[target] >= 0:
            builder.fields[FIRST_VALUE] = instruction_indexes[target] - index - 1
        else:
            _set_role(builder.shape, FIRST_VALUE, OFFSET)


@inlined
def _get_shape_key(shape: Shape) -> tuple[int, int, int, int]:
    """Return every field of `shape` except `parts`, for hashing and comparison."""
    sizes = (shape.operation << 16) | (shape.length << 8) | shape.part_count
    return load_word(shape.template, 0), load_word(shape.template, 8), shape.roles, sizes


@helper
def intern_shape(table: ShapeTable, shape: Shape) -> int:
    """Return the ID of `shape`, adding it to `table` if it is new. Return -1 if the table is full."""
    key, digest = _get_shape_key(shape), load_word(shape.parts, 0)
    for word in key:
        digest = mix_hash(digest, word)
    slot = hash_word(digest, _SLOT_BITS)
    while table.slots[slot]:
        existing = table.shapes[table.slots[slot] - 1]
        if _get_shape_key(existing) == key and are_bytes_equal(existing.parts, shape.parts):
            return table.slots[slot] - 1
        slot = (slot + 1) & (len(table.slots) - 1)
    if table.count == MAX_SHAPES:
        return -1
    table.shapes[table.count] = shape
    table.count += 1
    table.slots[slot] = table.count
    return table.count - 1


@inlined
def finish_instruction(builder: InstructionBuilder, shape_id: int, record: InstructionRecord) -> None:
    record.header = shape_id
    for field in range(REGISTER_COUNT):
        record.header |= pack_register(builder.fields[field], field)
    record.values = pack_value(builder.fields[FIRST_VALUE], 0) | pack_value(builder.fields[FIRST_VALUE + 1], 1)
