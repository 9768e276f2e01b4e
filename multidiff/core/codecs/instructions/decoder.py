"""Decodes the instruction codec's streams. A block that is only an ancestor is not assembled afterwards."""

from multidiff.core.codecs.instructions.inheritance import DEFAULT_MODEL_SETTINGS, create_code_state, inherit_model
from multidiff.core.codecs.instructions.mixed.decoder import decode_mixed_records
from multidiff.core.codecs.instructions.pipeline import decode_passes
from multidiff.core.codecs.instructions.records import (
    BANK_COUNT,
    FIELD_COUNT,
    KIND_COUNT,
    LAYOUT_SIZE,
    MAX_LENGTH,
    MAX_PARTS,
    MAX_SHAPES,
    MIXED,
    REGISTER_COUNT,
    THREE_PASS,
    CodeState,
    Shape,
    get_role,
)
from multidiff.core.codecs.instructions.single_pass import decode_single_pass
from multidiff.core.language import I64, U16, Bytes, Ref, Span, helper, kernel
from multidiff.core.language.primitives import copy, fill, load, local
from multidiff.core.support.arena import Arena
from multidiff.core.support.cursor import Cursor, require_end, take_bytes, take_varint
from multidiff.core.support.failures import require

TEMPLATES, LAYOUTS, SCRIPT, SETTINGS = range(4)


@helper
def _read_shape(shape: Shape, templates: Cursor, layouts: Cursor) -> None:
    shape.roles, shape.operation = load(I64, take_bytes(layouts, 8), 0), load(U16, take_bytes(layouts, 2), 0)
    shape.length = take_bytes(layouts, 1)[0]
    shape.part_count = take_bytes(layouts, 1)[0]
    copy(take_bytes(layouts, len(shape.parts)), shape.parts)
    is_valid = 0 < shape.length <= MAX_LENGTH and shape.part_count <= MAX_PARTS
    for field in range(FIELD_COUNT):
        is_valid &= get_role(shape.roles, field) < (BANK_COUNT if field < REGISTER_COUNT else KIND_COUNT)
    require(is_valid, "invalid shape: length {}, {} parts", shape.length, shape.part_count)
    fill(shape.template, 0)
    copy(take_bytes(templates, shape.length), shape.template)


@kernel
def decode_records(
    streams: Span[Bytes],
    inherited: Ref[CodeState],
    block_size: int,
    result_arena: Arena,
    scratch: Arena,
    thread_count: int,
) -> CodeState:
    """Decode the block's shapes and records into `result_arena`.

    The result has no references outside that arena, and `inherited` is not modified.
    """
    templates, layouts, script = local(Cursor), local(Cursor), local(Cursor)
    templates.rest, layouts.rest, script.rest = streams[TEMPLATES], streams[LAYOUTS], streams[SCRIPT]
    record_count, new_shape_count = take_varint(script), len(layouts.rest) // LAYOUT_SIZE
    inherited_shape_count = len(inherited.shapes) if inherited else 0
    shape_count = inherited_shape_count + new_shape_count
    require(0 < record_count <= block_size, "instruction count {} is outside 1 to {}", record_count, block_size)
    require(0 < shape_count <= MAX_SHAPES, "shape count {} is outside 1 to {}", shape_count, MAX_SHAPES)
    code = create_code_state(inherited, new_shape_count, record_count, result_arena)
    for shape in code.shapes[inherited_shape_count:]:
        _read_shape(shape, templates, layouts)
    require_end(templates)
    require_end(layouts)
    settings = streams[SETTINGS]
    require(len(settings) in (0, 2), "instruction model settings have {} bytes, expected 0 or 2", len(settings))
    kind, bits = (settings[0], settings[1]) if settings else DEFAULT_MODEL_SETTINGS
    inherit_model(code, inherited, kind, bits, result_arena)
    if kind == THREE_PASS:
        decode_passes(code, script, scratch, thread_count)
    elif kind == MIXED:
        decode_mixed_records(code, script.rest, scratch)
    else:
        decode_single_pass(code, script.rest, scratch)
    return code
