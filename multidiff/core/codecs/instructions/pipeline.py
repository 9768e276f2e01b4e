"""Decodes a three-pass edit script, as a pipeline on up to three threads.

The structure pass writes the steps and the shape IDs, the register pass then completes the headers, and the value pass
writes the values. A pass reads only what it or an earlier pass has written, so the result does not depend on the number
of threads. Threads are not bound to passes: each claims any pass that has input, so a single thread completes all.
"""

from typing import Annotated

from multidiff.core.codecs.instructions.events import (
    JUMP_BACK,
    PASS_COUNT,
    REGISTER_PASS,
    STRUCTURE_PASS,
    VALUE_PASS,
    ScriptStep,
)
from multidiff.core.codecs.instructions.rans_coder import (
    RansCoder,
    attach_model,
    finish_decoding,
    require_input,
    start_decoding,
)
from multidiff.core.codecs.instructions.records import CodeState, InstructionRecord
from multidiff.core.codecs.instructions.registers import RegisterState, code_step_registers
from multidiff.core.codecs.instructions.script import ScriptState, create_script_state
from multidiff.core.codecs.instructions.structure import StructureState, code_event
from multidiff.core.codecs.instructions.values import ValueState, code_step_values
from multidiff.core.language import Ref, Span, Struct, callback, helper, inlined, kernel, vectorised
from multidiff.core.language.primitives import address_of, attempt, fail, local, prefetch
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct
from multidiff.core.support.cursor import Cursor, take_bytes, take_varint
from multidiff.core.support.threads import (
    Condition,
    Lock,
    acquire_lock,
    notify_all,
    release_lock,
    run_on_threads,
    wait_for_condition,
)

CHUNK_STEP_COUNT = 4096
"""A pass publishes its progress after this many steps, which take about a hundred times as long as the system calls."""
MIN_THREADED_SIZE = 1 << 14
"""A script of fewer bytes decodes in about 2 ms, which is too short to repay the creation of threads."""
_PREFETCH_DISTANCE = 4


class _PassProgress(Struct):
    coder: Ref[RansCoder]
    step_count: int
    """The number of steps that the pass has completed."""
    is_claimed: bool
    is_finished: bool
    failure: int


class _Pipeline(Struct):
    state: Ref[ScriptState]
    steps: Span[ScriptStep]
    chunk_step_count: int
    passes: Annotated[Span[_PassProgress], PASS_COUNT]
    lock: Lock
    progress: Condition


@vectorised
def _decode_structure(coder: RansCoder, state: StructureState, steps: Span[ScriptStep]) -> int:
    """Decode events until `steps` is full or the script ends, and return the number of steps."""
    step_count = 0
    while step_count < len(steps) and state.index < len(state.records):
        step = steps[step_count]
        code_event(coder, state, (0, 0, 0), 0, step)
        require_input(coder, state.index)
        # No other cursor move affects the later passes.
        step_count += (step.length != 0) | (step.event == JUMP_BACK)
    return step_count


@inlined
def _prefetch_source(records: Span[InstructionRecord], steps: Span[ScriptStep], step_index: int) -> None:
    prefetch(records, steps[min(step_index + _PREFETCH_DISTANCE, len(steps) - 1)].source)


@vectorised
def _decode_registers(coder: RansCoder, state: RegisterState, steps: Span[ScriptStep]) -> None:
    for step_index, step in enumerate(steps):
        _prefetch_source(state.records, steps, step_index)
        code_step_registers(coder, state, step)


@vectorised
def _decode_values(coder: RansCoder, state: ValueState, steps: Span[ScriptStep]) -> None:
    for step_index, step in enumerate(steps):
        _prefetch_source(state.records, steps, step_index)
        code_step_values(coder, state, step)


@helper
def _decode_chunk(pipeline: _Pipeline, pass_index: int, steps: Span[ScriptStep], result: _PassProgress) -> None:
    """Run a pass over `steps`. `result` is a private copy of the pass's progress, which the caller publishes."""
    state, coder, step_count = pipeline.state, result.coder, len(steps)
    if pass_index == STRUCTURE_PASS:
        step_count = _decode_structure(coder, state.structure, steps)
        index = state.structure.index
    elif pass_index == REGISTER_PASS:
        _decode_registers(coder, state.registers, steps)
        index = state.registers.index
    else:
        _decode_values(coder, state.values, steps)
        index = state.values.index
    result.step_count, result.is_finished = result.step_count + step_count, index == len(state.structure.records)
    if result.is_finished:
        finish_decoding(coder)


@helper
def _get_available_steps(pipeline: _Pipeline, pass_index: int) -> Span[ScriptStep]:
    """Return the next chunk of a pass, which is empty if the pass cannot run now. The caller holds the lock."""
    progress = pipeline.passes[pass_index]
    end = len(pipeline.steps) if pass_index == STRUCTURE_PASS else pipeline.passes[pass_index - 1].step_count
    step_count = 0 if progress.is_claimed or progress.is_finished else end - progress.step_count
    return pipeline.steps[progress.step_count :][: min(step_count, pipeline.chunk_step_count)]


@helper
def _run_pass(pipeline: _Pipeline, pass_index: int) -> None:
    """Run a pass for as long as it has input, which keeps its model in this core's cache. The caller holds the lock."""
    progress, result = pipeline.passes[pass_index], local(_PassProgress)
    steps = _get_available_steps(pipeline, pass_index)
    while steps:
        progress.is_claimed, result.coder, result.step_count = True, progress.coder, progress.step_count
        release_lock(pipeline.lock)
        failure = attempt(_decode_chunk, pipeline, pass_index, steps, result)
        acquire_lock(pipeline.lock)
        progress.is_claimed, progress.step_count, progress.failure = False, result.step_count, failure
        progress.is_finished |= result.is_finished
        # Earlier passes continue after a failure, so the reported failure does not depend on the threads' timing.
        for later_progress in pipeline.passes[pass_index if failure else PASS_COUNT :]:
            later_progress.is_finished = True
        notify_all(pipeline.progress)
        steps = _get_available_steps(pipeline, pass_index)


@callback
def _run_worker(pipeline: _Pipeline) -> int:
    """Run passes until every unfinished one is claimed by another thread."""
    acquire_lock(pipeline.lock)
    while True:
        has_unclaimed_pass, runnable_pass = False, PASS_COUNT
        for pass_index in range(VALUE_PASS, -1, -1):
            progress = pipeline.passes[pass_index]
            has_unclaimed_pass |= not (progress.is_claimed or progress.is_finished)
            if _get_available_steps(pipeline, pass_index):
                runnable_pass = pass_index
        if runnable_pass < PASS_COUNT:
            _run_pass(pipeline, runnable_pass)
        elif has_unclaimed_pass:
            wait_for_condition(pipeline.progress, pipeline.lock)
        else:
            release_lock(pipeline.lock)
            return 0


@kernel
def decode_passes(code: CodeState, script: Cursor, scratch: Arena, thread_count: int) -> None:
    """Decode the current block's records from the rest of `script`. `thread_count` includes the calling thread."""
    pipeline = local(_Pipeline)
    thread_count = min(thread_count, PASS_COUNT) if len(script.rest) >= MIN_THREADED_SIZE else 1
    pipeline.state = create_script_state(code, scratch)
    # At most one cursor move precedes each event that appends records.
    pipeline.steps = allocate_span(scratch, ScriptStep, 2 * (len(code.records) - code.inherited_count))
    pipeline.chunk_step_count = CHUNK_STEP_COUNT if thread_count > 1 else len(pipeline.steps)
    for pass_index, progress in enumerate(pipeline.passes):
        progress.coder = allocate_struct(scratch, RansCoder)
        attach_model(progress.coder, code, pass_index)
        size = take_varint(script) if pass_index < VALUE_PASS else len(script.rest)
        start_decoding(progress.coder, take_bytes(script, size))
    run_on_threads(address_of(_run_worker), address_of(pipeline), thread_count)
    for progress in pipeline.passes:
        fail(progress.failure)
