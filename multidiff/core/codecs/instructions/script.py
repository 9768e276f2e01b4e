"""The state of an edit script, which consists of the states of its three passes."""

from multidiff.core.codecs.instructions.records import CodeState
from multidiff.core.codecs.instructions.registers import RegisterState, create_register_state, predict_header
from multidiff.core.codecs.instructions.structure import StructureState, create_structure_state, get_region
from multidiff.core.codecs.instructions.values import ValueState, create_value_state, predict_values
from multidiff.core.language import Ref, Struct, helper, inlined
from multidiff.core.support.arena import Arena, allocate_struct


class ScriptState(Struct):
    """Each state is a separate allocation, so threads that run different passes share no cache line."""

    structure: Ref[StructureState]
    registers: Ref[RegisterState]
    values: Ref[ValueState]


@helper
def create_script_state(code: CodeState, arena: Arena) -> ScriptState:
    state = allocate_struct(arena, ScriptState)
    state.structure = create_structure_state(code, arena)
    state.registers = create_register_state(code, arena)
    state.values = create_value_state(code, arena)
    return state


@inlined
def predict_record(state: ScriptState, source: int) -> tuple[int, int]:
    """Return the (header, values) predicted from record `source`, in the cursor's region."""
    region = get_region(state.structure)
    return predict_header(state.registers, region, source), predict_values(state.values, region, source)
