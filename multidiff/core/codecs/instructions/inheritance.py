"""Initializes a block's shapes, records and model from those of its parent."""

from multidiff.core.codecs.instructions.events import PASS_COUNT
from multidiff.core.codecs.instructions.mixed.field_coder import get_model_size
from multidiff.core.codecs.instructions.rans_coder import FrequencyRow
from multidiff.core.codecs.instructions.records import (
    MIXED,
    SINGLE_PASS,
    THREE_PASS,
    CodeState,
    InstructionRecord,
    Shape,
)
from multidiff.core.language import U8, Ref, helper
from multidiff.core.language.primitives import copy, fill, size_of
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct
from multidiff.core.support.failures import require

DEFAULT_MODEL_SETTINGS = (SINGLE_PASS, 14)
"""The model kind and table bits of a block whose settings stream is empty."""
MIN_MODEL_BITS, MAX_MODEL_BITS = (14, 14, 12), (18, 24, 18)
"""Both are indexed by model kind."""


@helper
def create_code_state(inherited: Ref[CodeState], shape_count: int, record_count: int, arena: Arena) -> CodeState:
    """Return a copy of `inherited` with capacity for `shape_count` more shapes and `record_count` more records."""
    code = allocate_struct(arena, CodeState)
    code.inherited_count = len(inherited.records) if inherited else 0
    code.shapes = allocate_span(arena, Shape, shape_count + (len(inherited.shapes) if inherited else 0))
    code.records = allocate_span(arena, InstructionRecord, code.inherited_count + record_count)
    if inherited:
        copy(inherited.shapes, code.shapes)
        copy(inherited.records, code.records)
    return code


@helper
def inherit_model(code: CodeState, inherited: Ref[CodeState], kind: int, bits: int, arena: Arena) -> None:
    """Copy the parent's model if it has the same `kind` and `bits`. Otherwise start with a zeroed model."""
    is_valid = kind <= THREE_PASS and MIN_MODEL_BITS[kind] <= bits <= MAX_MODEL_BITS[kind]
    require(is_valid, "invalid instruction model: kind {}, {} bits", kind, bits)
    code.model_kind, code.model_bits = kind, bits
    table_count = PASS_COUNT if kind == THREE_PASS else 1
    size = get_model_size(bits) if kind == MIXED else (table_count * size_of(FrequencyRow)) << bits
    code.model = allocate_span(arena, U8, size)
    if inherited and inherited.model_kind == kind and inherited.model_bits == bits:
        copy(inherited.model, code.model)
    else:
        fill(code.model, 0)
