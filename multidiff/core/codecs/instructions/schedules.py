"""Codes NVIDIA's scheduling control bits, which are values of the kind SCHEDULE."""

from typing import Annotated

from multidiff.core.codecs.instructions import context_ids
from multidiff.core.codecs.instructions.rans_coder import Contexts, RansCoder, code_symbol, prefetch_row
from multidiff.core.codecs.instructions.records import FIRST_WRITTEN, get_register, hash_pair
from multidiff.core.language import Struct, Words, helper, inlined

# From bit 0, a schedule holds the stall count (4 bits), the yield flag, the reuse flags, and two 6-bit groups: the wait
# mask and the barriers.
_YIELD_SHIFT, _REUSE_SHIFT, _GROUPS_SHIFT, _GROUP_BITS = 4, 5, 9, 6
_MAX_CONTEXT_STALL = 3
_YIELDS, _HAS_REUSE, _HAS_FIRST_GROUP = 1, 2, 4
_READ_PREDICATE, _WRITTEN_PREDICATE = 3, 5


class ScheduleState(Struct):
    last_groups: Annotated[Words, 2]
    """The most recently coded wait mask and barriers."""
    last_group_index: int


@inlined
def has_dependency(previous_header: int, header: int) -> bool:
    """Return whether `header` reads the register or predicate that `previous_header` writes, which causes a stall."""
    is_dependent = get_register(header, _READ_PREDICATE) == get_register(previous_header, _WRITTEN_PREDICATE)
    for field in range(_READ_PREDICATE):
        is_dependent |= get_register(header, field) == get_register(previous_header, FIRST_WRITTEN)
    return is_dependent


@inlined
def _get_group(schedule: int, group: int) -> int:
    return (schedule >> (_GROUPS_SHIFT + _GROUP_BITS * group)) & 63


@helper
def code_schedule(
    coder: RansCoder,
    state: ScheduleState,
    value: int,
    source: int,
    contexts: Contexts,
    previous_instruction: int,
    has_explicit_shape: bool,
) -> int:
    """Code the stall count, then the yield flag with a flag for each nonzero part, and then the nonzero parts.

    The optional parts are the reuse flags, the wait mask and the barriers.
    """
    for stall in range(1, _MAX_CONTEXT_STALL + 1):
        prefetch_row(coder, context_ids.SCHEDULE_FLAGS + (stall << 8), contexts[1], 1)
        prefetch_row(coder, context_ids.SCHEDULE_FLAGS + (stall << 8), contexts[2], 2)
    stall, reuse = code_symbol(coder, value & 15, context_ids.STALL, contexts), (value >> _REUSE_SHIFT) & 15
    flags = ((value >> _YIELD_SHIFT) & _YIELDS) | (_HAS_REUSE * (reuse != 0))
    for group in range(2):
        flags |= (_HAS_FIRST_GROUP << group) * (_get_group(value, group) != 0)
    flags = code_symbol(coder, flags, context_ids.SCHEDULE_FLAGS + (min(stall, _MAX_CONTEXT_STALL) << 8), contexts)
    result = stall | ((flags & _YIELDS) << _YIELD_SHIFT)
    if flags & _HAS_REUSE:
        result |= code_symbol(coder, reuse, context_ids.REUSE, contexts) << _REUSE_SHIFT
    for group in range(2):
        if flags & (_HAS_FIRST_GROUP << group):
            group_context = hash_pair(state.last_groups[1 - group], state.last_group_index)
            contexts = (group_context, hash_pair(_get_group(source, group), has_explicit_shape), previous_instruction)
            bits, context_id = _get_group(value, group), context_ids.SCHEDULE_GROUP + group
            high = code_symbol(coder, bits >> 3, context_id, contexts)
            low = code_symbol(coder, bits & 7, context_id + ((high + 1) << 8), contexts)
            bits = ((high & 7) << 3) | (low & 7)
            state.last_groups[group], state.last_group_index = bits, group
            result |= bits << (_GROUPS_SHIFT + _GROUP_BITS * group)
    return result
