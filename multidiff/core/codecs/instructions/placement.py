"""Inserts a record's fields into its shape's template, part by part or with AVX2 byte shuffles."""

# mypy: disable-error-code="empty-body"

from typing import Annotated, TypeAlias

from multidiff.core.codecs.instructions.records import (
    FIELD_COUNT,
    FIRST_VALUE,
    MAX_LENGTH,
    MAX_PARTS,
    REGISTER_COUNT,
    Shape,
    get_register,
    pack_value,
)
from multidiff.core.language import I64, U8, U16, Span, Struct, Vector, external, helper, inlined
from multidiff.core.language.primitives import fill, load, local_span, reinterpret, shift_right, vector
from multidiff.core.support.words import load_word

Instruction: TypeAlias = Annotated[Vector, U8, MAX_LENGTH]
_InstructionWords: TypeAlias = Annotated[Vector, I64, 2]
_RecordPair: TypeAlias = Annotated[Vector, I64, 4]
_RecordPairBytes: TypeAlias = Annotated[Vector, U8, 2 * MAX_LENGTH]
_Windows: TypeAlias = Annotated[Vector, U16, MAX_LENGTH]
_LAYER_COUNT = 2


class PartPlacement(Struct):
    """How to insert one part: shift its field right by `consumed_bits`, rotate it, and mask it for each word."""

    low_mask: int
    high_mask: int
    field: U8
    consumed_bits: U8
    rotation: U8


PartPlacements: TypeAlias = Annotated[Span[PartPlacement], MAX_PARTS]


class ShuffleLayer(Struct):
    """How to insert one part into each byte of an instruction.

    For each byte, a shuffle selects a window of two adjacent bytes of the record. A multiplication shifts the part's
    bits into the window's high byte, and a mask clears the other bits.
    """

    selectors: Annotated[Span[U16], MAX_LENGTH]
    factors: Annotated[Span[U16], MAX_LENGTH]
    masks: Annotated[Span[U16], MAX_LENGTH]


ShuffleLayers: TypeAlias = Annotated[Span[ShuffleLayer], _LAYER_COUNT]


@external("llvm.x86.avx2.pshuf.b")
def _shuffle_bytes(source: _RecordPairBytes, selectors: _RecordPairBytes) -> _RecordPairBytes: ...


@inlined
def _get_part(shape: Shape, part: int) -> tuple[int, int, int]:
    """Return the part's (field, width, bit position)."""
    descriptor = shape.parts[2 * part]
    return descriptor >> 5, (descriptor & 31) + 1, shape.parts[2 * part + 1] & 127


@helper
def compute_placements(shape: Shape, placements: PartPlacements) -> None:
    consumed_bits = local_span(int, FIELD_COUNT)
    for part in range(shape.part_count):
        (field, width, bit), placement = _get_part(shape, part), placements[part]
        placement.field, placement.consumed_bits, placement.rotation = field, min(consumed_bits[field], 63), bit & 63
        mask = (1 << width) - 1
        placement.low_mask = mask << bit if bit < 64 else 0
        placement.high_mask = (mask >> 1) >> (63 - bit) if bit < 64 else mask << (bit - 64)
        consumed_bits[field] += width


@helper
def compute_layers(shape: Shape, layers: ShuffleLayers) -> bool:
    """Return False if over two parts share a byte, or if the parts of a field exceed its width in the record."""
    consumed_bits, part_counts = local_span(int, FIELD_COUNT), local_span(U8, MAX_LENGTH)
    fill(layers, 0)
    for part in range(shape.part_count):
        field, width, bit = _get_part(shape, part)
        field_bit, field_width = (16 + 8 * field, 8) if field < REGISTER_COUNT else (32 * (field - 4), 32)
        source_bit = field_bit + consumed_bits[field]
        consumed_bits[field] += width
        if consumed_bits[field] > field_width:
            return False
        for byte in range(bit >> 3, min((bit + width + 7) >> 3, shape.length)):
            if part_counts[byte] == _LAYER_COUNT:
                return False
            layer, offset = layers[part_counts[byte]], 8 * byte - bit
            part_counts[byte] += 1
            low_byte, shift = divmod(source_bit + offset - 1, 8)
            layer.selectors[byte], layer.factors[byte] = low_byte | ((low_byte + 1) << 8), 0x80 >> shift
            layer.masks[byte] = (((1 << width) - 1) << 8 >> (offset + 8) & 0xFF) << 8
    return True


@inlined
def apply_placements(shape: Shape, placements: PartPlacements, header: int, values: tuple[int, int]) -> Instruction:
    fields = local_span(int, FIELD_COUNT)
    for field in range(REGISTER_COUNT):
        fields[field] = get_register(header, field)
    fields[FIRST_VALUE], fields[FIRST_VALUE + 1] = values
    low, high = load_word(shape.template, 0), load_word(shape.template, 8)
    for placement in placements[: shape.part_count]:
        bits = fields[placement.field] >> placement.consumed_bits
        bits = (bits << placement.rotation) | shift_right(bits, -placement.rotation)
        low ^= bits & placement.low_mask
        high ^= bits & placement.high_mask
    return reinterpret(Instruction, vector(_InstructionWords, (low, high)))


@inlined
def apply_layers(shape: Shape, layers: ShuffleLayers, header: int, values: tuple[int, int]) -> Instruction:
    """The caller must be compiled for AVX2, whose shuffle needs a copy of the record in each half of the vector."""
    packed_values, windows = pack_value(values[0], 0) | pack_value(values[1], 1), vector(_Windows, 0)
    source = reinterpret(_RecordPairBytes, vector(_RecordPair, (header, packed_values, header, packed_values)))
    for layer in layers:
        selected = reinterpret(_Windows, _shuffle_bytes(source, load(_RecordPairBytes, layer.selectors, 0)))
        windows ^= (selected * load(_Windows, layer.factors, 0)) & load(_Windows, layer.masks, 0)
    return vector(Instruction, windows >> 8) ^ load(Instruction, shape.template, 0)
