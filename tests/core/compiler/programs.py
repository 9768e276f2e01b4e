"""Compiling small test programs in the kernel language, with the core's compiler."""

import importlib.util
import itertools
import platform
import sys
import textwrap

from hypothesis import strategies as st

from multidiff.core.compiler.linking import link_library
from multidiff.core.compiler.objects import compile_module
from multidiff.core.compiler.products import compile_modules
from multidiff.core.compiler.sources import get_root_functions
from multidiff.core.language.functions import Role

_IMPORTS = (
    "from typing import *; from multidiff.core.language import *; from multidiff.core.language.primitives import *; "
    "from multidiff.core.support.failures import require"
)
_PROGRAM_INDEXES = itertools.count()


def wrap_to_int64(number):
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


_NEAR_POWERS = st.builds(lambda bit, step: wrap_to_int64((1 << bit) + step), st.integers(0, 64), st.integers(-2, 2))
WORDS = st.integers(-70, 70) | st.integers(-(1 << 63), (1 << 63) - 1) | _NEAR_POWERS


class Program:
    """`source` needs no imports. If it starts with a line break, its line numbers match those in the string."""

    def __init__(self, directory, source):
        self.name = f"program{next(_PROGRAM_INDEXES)}"
        self.path = directory / f"{self.name}.py"
        self.path.write_text(_IMPORTS + textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location(self.name, self.path)
        self.module = sys.modules[self.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)

    def compile(self, machine=None, is_checked=False, coverage_log=""):
        return compile_module(self.name, machine or platform.machine(), is_checked, False, False, coverage_log)

    def link(self, machine=None, core_modules=(), **settings):
        machine = machine or platform.machine()
        roots = [
            root for name in (self.name, *core_modules) for root in get_root_functions(importlib.import_module(name))
        ]
        exports = [root.entry_symbol if root.role == Role.KERNEL else root.symbol for root in roots]
        self.library = self.path.with_name(f"lib{self.name}-{machine}.so")
        link_library(
            self.compile(machine, **settings) + compile_modules(core_modules, machine), exports, machine, self.library
        )
        return self

    def call(self, name, *arguments):
        return getattr(self.module, name).call_in_library(str(self.library), *arguments)
