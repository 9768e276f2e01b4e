"""The complete state of the context-mixing model while it codes a block."""

from typing import Annotated

from multidiff.core.codecs.instructions.mixed.field_coder import FieldCoder
from multidiff.core.codecs.instructions.mixed.match_models import MatchSet, get_confidence
from multidiff.core.codecs.instructions.move_to_front import LANE_COUNT
from multidiff.core.codecs.instructions.records import BANK_COUNT, KIND_COUNT
from multidiff.core.language import I16, I32, Span, Struct, Table, Words, inlined
from multidiff.core.support.words import hash_word

RECENT_VALUE_COUNT, RECENT_TARGET_COUNT = 8, 4
BARRIER_COUNT = 8
_VALUE_CACHE_BITS = 16


class CachedValue(Struct):
    key: I32
    value: I32


class ScoreboardEntry(Struct):
    """The pending accesses of one register."""

    write_clock: int
    """The simulated cycle of the last write."""
    producer: int
    """The operation index of the last write plus 1, or 0 if a barrier tracks that write."""
    barriers: Annotated[Words, 2]
    set_at: Annotated[Words, 2]
    """`barriers` holds the barriers of the last variable-latency write and read, and `set_at` their timestamps."""


class MixedModelState(MatchSet):
    field_coder: FieldCoder
    unread_registers: Annotated[Table[I16], BANK_COUNT, LANE_COUNT]
    read_registers: Annotated[Table[I16], BANK_COUNT, LANE_COUNT]
    last_written: Annotated[Words, BANK_COUNT]
    dead_masks: Annotated[Words, BANK_COUNT]
    """For each bank, a mask of those of the first 64 registers that a match model predicts to be dead."""
    ranks: int
    """The ranks of the correct candidates for the current record's registers, four bits each."""
    recent_values: Annotated[Table[I32], KIND_COUNT, RECENT_VALUE_COUNT]
    recent_targets: Annotated[Words, RECENT_TARGET_COUNT]
    value_cache: Annotated[Span[CachedValue], 1 << _VALUE_CACHE_BITS]
    clock: int
    yielded_at: int
    waited_at: Annotated[Words, BARRIER_COUNT]
    busy_barriers: int
    recent_barriers: int
    recent_schedules: int
    scoreboard: Annotated[Span[ScoreboardEntry], BANK_COUNT * 256]


@inlined
def get_cached_value(state: MixedModelState, key: int, default: int) -> int:
    entry = state.value_cache[hash_word(key, _VALUE_CACHE_BITS)]
    return entry.value if entry.key == hash_word(key, 31 + _VALUE_CACHE_BITS) & 0x7FFFFFFF else default


@inlined
def set_cached_value(state: MixedModelState, key: int, value: int) -> None:
    entry = state.value_cache[hash_word(key, _VALUE_CACHE_BITS)]
    entry.key, entry.value = hash_word(key, 31 + _VALUE_CACHE_BITS) & 0x7FFFFFFF, value


@inlined
def get_joint_confidence(state: MixedModelState) -> int:
    """Combine the confidences of the two best match models into a value below MIXER_SELECTOR_COUNT."""
    return get_confidence(state.match_models[0]) * 8 + get_confidence(state.match_models[1])
