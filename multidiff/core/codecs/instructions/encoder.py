"""The kernels that encode instruction records as a three-pass edit script."""

from multidiff.core.codecs.instructions.assembler import compute_start_offsets
from multidiff.core.codecs.instructions.event_selection import select_event
from multidiff.core.codecs.instructions.events import PASS_COUNT, REGISTER_PASS, STRUCTURE_PASS, VALUE_PASS, ScriptStep
from multidiff.core.codecs.instructions.inheritance import create_code_state, inherit_model
from multidiff.core.codecs.instructions.rans_coder import STATE_SIZE, RansCoder, attach_model, finish_encoding
from multidiff.core.codecs.instructions.records import CodeState, InstructionRecord, Shape
from multidiff.core.codecs.instructions.registers import code_step_registers
from multidiff.core.codecs.instructions.script import create_script_state
from multidiff.core.codecs.instructions.structure import code_event
from multidiff.core.codecs.instructions.values import code_step_values
from multidiff.core.codecs.interface import BlockSegment
from multidiff.core.language import I32, Bytes, Ref, Span, Words, kernel, vectorised
from multidiff.core.language.primitives import copy, local, local_span
from multidiff.core.support.arena import Arena
from multidiff.core.support.failures import require

IS_ENCODING = True


@kernel
def extend_code_state(
    inherited: Ref[CodeState],
    shapes: Span[Shape],
    records: Span[InstructionRecord],
    kind: int,
    bits: int,
    result_arena: Arena,
) -> CodeState:
    """Return a copy of `inherited` with `shapes` and `records` appended, and a model of the given `kind` and `bits`."""
    code = create_code_state(inherited, len(shapes), len(records), result_arena)
    copy(shapes, code.shapes[len(code.shapes) - len(shapes) :])
    copy(records, code.records[code.inherited_count :])
    inherit_model(code, inherited, kind, bits, result_arena)
    return code


@kernel
def list_start_offsets(code: CodeState, segments: Span[BlockSegment], starts: Words) -> None:
    """Store each instruction's offset in `starts`, which needs one more element than the current block has records."""
    records, count = code.records[code.inherited_count :], 0
    for segment in segments:
        count += compute_start_offsets(code.shapes, records[count:], segment, starts[count:])


@vectorised
def encode_script(code: CodeState, sources: Span[I32], buffer: Bytes, sizes: Words, scratch: Arena) -> Bytes:
    """Return the passes' streams back to back, as a slice of `buffer`, and store the size of each in `sizes`.

    Each pass gets a third of `buffer`, and fails if that has fewer than four bytes for each of its symbols.
    """
    coders, capacity = local_span(RansCoder, PASS_COUNT), (len(buffer) // PASS_COUNT) & -STATE_SIZE
    for pass_index, coder in enumerate(coders):
        attach_model(coder, code, pass_index)
        coder.words, coder.position = buffer[pass_index * capacity :][:capacity], STATE_SIZE
    state, step = create_script_state(code, scratch), local(ScriptStep)
    # The choice of each event depends on the predictions of all passes, so the encoder interleaves them.
    while state.structure.index < len(code.records):
        selected = select_event(state, sources[state.structure.index - code.inherited_count :])
        code_event(coders[STRUCTURE_PASS], state.structure, selected, 0, step)
        code_step_registers(coders[REGISTER_PASS], state.registers, step)
        code_step_values(coders[VALUE_PASS], state.values, step)
    size = 0
    for pass_index, coder in enumerate(coders):
        require(
            coder.position <= capacity, "instruction script needs {} bytes, buffer has {}", coder.position, capacity
        )
        stream = finish_encoding(coder)
        copy(stream, buffer[size:])
        sizes[pass_index], size = len(stream), size + len(stream)
    return buffer[:size]
