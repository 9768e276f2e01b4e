"""Static checks that reject certainly invalid memory accesses, after type inference."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from numba import types
from numba.core import ir

from multidiff.core.compiler.constants import Constant
from multidiff.core.compiler.diagnostics import CompileError
from multidiff.core.compiler.types import SpanType, StaticType, StructType
from multidiff.core.language import layout as layouts
from multidiff.core.language import primitives
from multidiff.core.language.functions import Function, Role

ArgumentAliasQuery = Callable[[Function, tuple[Any, ...], Collection[int]], bool]
"""Returns whether a function, for the given argument types, may return memory of the arguments at the given indexes."""


def _is_negative(value_type: Any) -> bool:
    if isinstance(value_type, types.BaseTuple):
        return any(map(_is_negative, value_type))
    return isinstance(value_type, types.IntegerLiteral) and value_type.literal_value < 0


def _holds_address(value_type: Any) -> bool:
    if isinstance(value_type, types.BaseTuple):
        return any(map(_holds_address, value_type))
    return isinstance(value_type, SpanType | StructType | types.Pair | types.IteratorType)


def _is_reference(layout: Any) -> bool:
    return isinstance(layout, layouts.SpanLayout) or (isinstance(layout, layouts.StructLayout) and layout.is_reference)


class TypedBody:
    """A function body in SSA form, with the type of each variable."""

    def __init__(self, function_ir: Any, typemap: Any) -> None:
        self._statements = [statement for block in function_ir.blocks.values() for statement in block.body]
        self._definitions = {
            candidate.target.name: candidate.value for candidate in self._statements if isinstance(candidate, ir.Assign)
        }
        self._get_types = typemap

    def check_accesses(self, may_return_argument: ArgumentAliasQuery) -> None:
        for statement in self._statements:
            if any(self._is_negative_index(index) for index in self._find_indexes(statement)):
                _raise_compile_error("a span index cannot be negative: use `len`", statement)
            if isinstance(statement, ir.SetItem) and isinstance(self._get_definition(statement.target), Constant):
                _raise_compile_error("a global array or string is read-only", statement)
        stack_variables = [
            name for name, source in self._definitions.items() if self._get_callee(source) in _STACK_ALLOCATORS
        ]
        if statement := self._find_return(stack_variables, may_return_argument):
            _raise_compile_error("the result refers to stack memory from `local` or `local_span`", statement)

    def may_return_argument(self, argument_indexes: Collection[int], may_return_argument: ArgumentAliasQuery) -> bool:
        arguments = [
            name
            for name, source in self._definitions.items()
            if isinstance(source, ir.Arg) and source.index in argument_indexes
        ]
        return bool(self._find_return(arguments, may_return_argument))

    def _get_definition(self, variable: Any) -> Any:
        source = self._definitions.get(variable.name)
        if isinstance(source, ir.Var):
            return self._get_definition(source)
        return source.value if isinstance(source, ir.Global) else source

    def _get_callee(self, source: Any) -> Any:
        called = self._get_types[source.func.name] if isinstance(source, ir.Expr) and source.op == "call" else None
        return called.value if isinstance(called, StaticType) else None

    def _find_indexes(self, statement: Any) -> Iterator[Any]:
        source: Any = getattr(statement, "value", None)
        if isinstance(statement, ir.SetItem):
            yield statement.index
        elif self._get_callee(source) in (primitives.load, primitives.store):
            yield source.args[2]
        elif getattr(source, "op", None) == "getitem" and isinstance(self._get_types[source.value.name], SpanType):
            yield source.index

    def _is_negative_index(self, index: Any) -> bool:
        origin = self._get_definition(index)
        if isinstance(origin, Constant) and isinstance(origin.value, slice):
            return min(origin.value.start or 0, origin.value.stop or 0) < 0
        parts = origin.args if self._get_callee(origin) is slice else [index]
        return any(_is_negative(self._get_types[part.name]) for part in parts)

    def _find_return(self, names: Collection[str], may_return_argument: ArgumentAliasQuery) -> Any:
        """Return the statement, if any, that returns memory of the variables `names`.

        Stores to memory are not tracked.
        """
        reached = set(names)
        while reached and (
            newly_reached := {
                name
                for name, source in self._definitions.items()
                if name not in reached
                and _holds_address(self._get_types[name])
                and self._is_derived(source, reached, may_return_argument)
            }
        ):
            reached |= newly_reached
        return next(
            (
                candidate
                for candidate in self._statements
                if isinstance(candidate, ir.Return) and candidate.value.name in reached
            ),
            None,
        )

    def _is_derived(self, source: Any, reached: set[str], may_return_argument: ArgumentAliasQuery) -> bool:
        if not isinstance(source, ir.Expr):
            return isinstance(source, ir.Var) and source.name in reached
        used = source.incoming_values if source.op == "phi" else source.list_vars()
        if not any(getattr(variable, "name", None) in reached for variable in used):
            return False
        callee = self._get_callee(source)
        if isinstance(callee, Function) and callee.role != Role.PRIMITIVE:
            argument_indexes = [index for index, argument in enumerate(source.args) if argument.name in reached]
            return may_return_argument(
                callee, tuple(self._get_types[argument.name] for argument in source.args), argument_indexes
            )
        owner = self._get_types[source.value.name] if source.op in ("getattr", "getitem", "getiter") else None
        if isinstance(owner, StructType):
            return not _is_reference(layouts.get_fields(owner.value)[source.attr][1])
        if isinstance(owner, SpanType):
            is_slice = source.op == "getitem" and not isinstance(self._get_types[source.index.name], types.Integer)
            return is_slice or not _is_reference(owner.value)
        return callee is not primitives.load


_STACK_ALLOCATORS = (primitives.local, primitives.local_span)


def _raise_compile_error(message: str, statement: Any) -> None:
    raise CompileError(message).add_location(statement.loc.filename, statement.loc.line)
