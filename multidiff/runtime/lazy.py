"""Lazy evaluation that is safe across forks: properties, imports and a package's exports."""

import importlib
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from . import system

Value = TypeVar("Value")

import_lock = threading.RLock()
"""Held around every import inside a function. A child forked during an import would deadlock on the module's lock."""

system.hold_during_forks(import_lock)


def create_lazy_getattr(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package` that imports each name on first use, from its module in `modules`."""

    def import_export(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with import_lock:
            value = getattr(importlib.import_module(modules[name], package), name)
        setattr(sys.modules[package], name, value)
        return value

    return import_export


class lazy(Generic[Value]):
    """A `cached_property` without a lock. Python 3.11's holds one while it computes, which deadlocks a forked child."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, _: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value
