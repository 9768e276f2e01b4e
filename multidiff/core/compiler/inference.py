"""Numba's type inference, with error messages in terms of the kernel language."""

import re
from typing import Any, NamedTuple

from numba.core import errors, typeinfer

from multidiff.core.compiler.diagnostics import CompileError, UnlocatedError, make_compile_error
from multidiff.core.compiler.types import format_type


class InferenceResult(NamedTuple):
    types: Any
    """The type of each variable, keyed by its name."""
    result: Any
    calls: Any


class _Constraints(typeinfer.ConstraintNetwork):  # type: ignore[misc]
    def propagate(self, inferer: Any) -> list[Exception]:
        """Run one round. A constraint can fail because a type is still unresolved, so only the last round's errors
        count.
        """
        failures: list[tuple[Exception, Any]] = []
        for constraint in self.constraints:
            try:
                constraint(inferer)
            except CompileError as compile_error:
                raise compile_error.add_location(constraint.loc.filename, constraint.loc.line) from None
            except Exception as error:
                failures.append((error, constraint.loc))
        failures.sort(key=lambda failure: not isinstance(failure[0], UnlocatedError))
        return [make_compile_error(error, location.filename, location.line) for error, location in failures[:1]]


class _Inferer(typeinfer.TypeInferer):  # type: ignore[misc]
    def __init__(self, context: Any, function_ir: Any) -> None:
        super().__init__(context, function_ir, errors.WarningsFixer(errors.NumbaWarning))
        self.constraints = _Constraints()

    def add_type(self, var: str, tp: Any, loc: Any, unless_locked: bool = False) -> None:
        type_variable = self.typevars[var]
        try:
            super().add_type(var, tp, loc, unless_locked)
        except errors.TypingError:
            if type_variable.locked:
                raise UnlocatedError(
                    f"the value has type {format_type(tp)}, but the annotation is {format_type(type_variable.type)}"
                ) from None
            name = "the expression" if var.startswith("$") else f"`{re.sub(r'[.].*', '', var)}`"
            raise UnlocatedError(
                f"{name} is {format_type(type_variable.type)} on one path and {format_type(tp)} on another"
            ) from None

    def copy_type(self, src_var: str, dest_var: str, loc: Any) -> None:
        if self.typevars[src_var].defined:
            self.add_type(dest_var, self.typevars[src_var].type, loc)


def infer_types(context: Any, target: Any, function_ir: Any, parameters: Any, result: Any) -> InferenceResult:
    inferer = _Inferer(context, function_ir)
    with context.callstack.register(target.target, inferer, function_ir.func_id, parameters):
        for index, (name, parameter) in enumerate(zip(function_ir.arg_names, parameters, strict=True)):
            inferer.seed_argument(name, index, parameter)
        if result is not None:
            inferer.seed_return(result)
        inferer.build_constraint()
        inferer.propagate()
        return InferenceResult(*inferer.unify())
