"""The state that the CUDA and HIP hooks have in common: the libraries that wait for a runtime, and its GPUs."""

# mypy: disable-error-code="empty-body"

from typing import Any

from multidiff.core.language import Ref, Struct, callback, external, helper, inlined, kernel
from multidiff.core.language.primitives import address_of, call_at, local, struct_at
from multidiff.core.loader.gpus import GpuSet, select_every_gpu
from multidiff.core.loader.hooks.exit_guard import ExitGuard, record_activity, register_exit_handler
from multidiff.core.loader.hooks.memory_reserve import MemoryReserve, release_reserve
from multidiff.core.loader.library import LoadedLibrary, Subscription, get_subscription, load_group, load_wrapper
from multidiff.core.loader.report import NO_STACK_MESSAGE
from multidiff.core.support.chains import remove_node
from multidiff.core.support.text import Chars
from multidiff.core.support.threads import acquire_lock, release_lock
from multidiff.core.system import isolation
from multidiff.core.system.process import write_to_standard_error


class Hook(Struct):
    guard: ExitGuard
    """Its lock protects the list of subscriptions and the GPUs."""
    reserve: MemoryReserve
    first: Ref[Subscription]
    has_started: bool
    present_gpus: GpuSet
    """Valid once `has_started` is set."""
    has_logged_failure: bool


@external("subscriber")
def _subscriber(subscription: Subscription, present_gpus: GpuSet, wrapper: int) -> int: ...


@callback
def _load_code(subscription: Subscription, present_gpus: GpuSet, wrapper: int) -> int:
    """Load the container of `wrapper` or, if the runtime will not ask for each, all. Returns the failure, or 0."""
    library = struct_at(LoadedLibrary, subscription.library)
    if not subscription.is_loaded and (present_gpus.is_eager or not subscription.is_lazy):
        subscription.is_loaded = True
        load_group(library, subscription.group, present_gpus, False)
    # After `load_group`, this retries a container that has failed.
    return load_wrapper(library, wrapper, present_gpus) if wrapper else 0


@inlined
def run_hook(hook: Hook, function: Any, context: int) -> bool:
    """Call the `callback` `function` in the isolated context. Returns False if there is no memory for its stack."""
    if hook.first:
        register_exit_handler(hook.guard)
    return isolation.run_isolated(function, context)


@kernel
def log_missing_stack(hook: Hook) -> None:
    if hook.first and not hook.has_logged_failure:
        hook.has_logged_failure = True
        write_to_standard_error(NO_STACK_MESSAGE)


@kernel
def subscribe(hook: Hook, library: LoadedLibrary, group: int, is_lazy: bool) -> None:
    subscription = get_subscription(library, group)
    subscription.hook, subscription.library = address_of(hook), address_of(library)
    subscription.load_code, subscription.group, subscription.is_lazy = address_of(_load_code), group, is_lazy
    acquire_lock(hook.guard.lock)
    subscription.next, hook.first = hook.first, subscription
    if hook.has_started:
        call_at(subscription.load_code, _subscriber, subscription, hook.present_gpus, 0)
    release_lock(hook.guard.lock)


@kernel
def load_for_subscriber(subscription: Subscription, reason: Chars) -> None:
    """Make another library load its deferred group for every GPU now, for the constant `reason`."""
    hook, gpus = struct_at(Hook, subscription.hook), local(GpuSet)
    select_every_gpu(gpus, reason)
    gpus.is_eager = True
    acquire_lock(hook.guard.lock)
    call_at(subscription.load_code, _subscriber, subscription, gpus, 0)
    release_lock(hook.guard.lock)


@kernel
def unsubscribe(subscription: Subscription) -> None:
    hook = struct_at(Hook, subscription.hook)
    if hook:
        acquire_lock(hook.guard.lock)
        hook.first, subscription.hook = remove_node(hook.first, subscription), 0
        if not hook.first:
            release_reserve(hook.reserve)
        release_lock(hook.guard.lock)


@helper
def notify_subscribers(hook: Hook, present_gpus: GpuSet, wrapper: int) -> int:
    """Call `_load_code` in each subscriber's own stub, and return a failure or 0. The caller holds the lock."""
    subscription, failure = hook.first, 0
    while subscription:
        failure = call_at(subscription.load_code, _subscriber, subscription, present_gpus, wrapper) or failure
        subscription = subscription.next
    record_activity(hook.guard)
    return failure
