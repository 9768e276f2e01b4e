"""Decodes the edit script of formats 1 and 2, in which the three passes are interleaved in one stream with one model.

The encoder no longer writes it, so the loader's stubs omit this module.
"""

from multidiff.core.codecs.instructions.events import ScriptStep
from multidiff.core.codecs.instructions.rans_coder import (
    RansCoder,
    attach_model,
    finish_decoding,
    require_input,
    start_decoding,
)
from multidiff.core.codecs.instructions.records import CodeState
from multidiff.core.codecs.instructions.registers import code_step_registers
from multidiff.core.codecs.instructions.script import ScriptState, create_script_state, predict_record
from multidiff.core.codecs.instructions.structure import code_event, has_source, prefetch_event_rows
from multidiff.core.codecs.instructions.values import code_step_values
from multidiff.core.language import Bytes, inlined, vectorised
from multidiff.core.language.primitives import local
from multidiff.core.support.arena import Arena


@inlined
def _compute_change_flags(state: ScriptState) -> int:
    """Return whether the prediction changes the source's header (bit 0), and whether it changes its values (bit 1)."""
    structure = state.structure
    if not has_source(structure):
        return 0
    source, predicted = structure.records[structure.cursor], predict_record(state, structure.cursor)
    return (predicted[0] != source.header) + 2 * (predicted[1] != source.values)


@vectorised
def decode_single_pass(code: CodeState, words: Bytes, scratch: Arena) -> None:
    coder, step, state = local(RansCoder), local(ScriptStep), create_script_state(code, scratch)
    attach_model(coder, code, 0)
    start_decoding(coder, words)
    while state.structure.index < len(code.records):
        code_event(coder, state.structure, (0, 0, 0), _compute_change_flags(state), step)
        require_input(coder, state.structure.index)
        # Whether the next prediction renames a register is not known yet, so the rows of both cases are prefetched.
        for change_flags in range(2):
            prefetch_event_rows(coder, state.structure, change_flags)
        code_step_registers(coder, state.registers, step)
        code_step_values(coder, state.values, step, state.registers.previous_modes & 0xFFFF)
    finish_decoding(coder)
