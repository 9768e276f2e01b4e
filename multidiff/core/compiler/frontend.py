"""Translating Python functions to unoptimised, machine-independent LLVM IR."""

import contextlib
import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llvmlite import ir as llvm
from numba import types
from numba.core import (
    callconv,
    compiler,
    cpu,
    errors,
    funcdesc,
    ir,
    ir_utils,
    lowering,
    postproc,
    ssa,
    targetconfig,
    typed_passes,
    typing,
    utils,
)

from multidiff.core.compiler import primitives as primitive_rules
from multidiff.core.compiler.constants import Constant, resolve_constants
from multidiff.core.compiler.diagnostics import CompileError, UnlocatedError, locate_errors, make_compile_error
from multidiff.core.compiler.emitter import Emitter, add_function
from multidiff.core.compiler.inference import infer_types
from multidiff.core.compiler.lines import LineTable, emit_coverage_probe, get_source_path
from multidiff.core.compiler.memory_checks import TypedBody
from multidiff.core.compiler.operations import RULES, Operation, lower_field_access
from multidiff.core.compiler.signatures import check_call, matches_primitive_signature
from multidiff.core.compiler.syntax import check_syntax
from multidiff.core.compiler.types import POINTER, WORD, StaticType, StructType, format_type, get_numba_type, is_number
from multidiff.core.language import layout as layouts
from multidiff.core.language import primitives
from multidiff.core.language.functions import Function, Role

_LOOP_BUILTINS = (range, enumerate, zip)
_OPERATOR_NAMES = utils.OPERATORS_TO_BUILTINS | {operator.getitem: "[]", operator.truth: "bool"}


@dataclass(eq=False)
class Instance:
    """A function specialised for the types of its parameters."""

    function: Function
    parameters: tuple[Any, ...]
    symbol: str
    result: Any = None
    llvm_ir: str | None = None
    callees: list["Instance"] = field(default_factory=list)
    has_tail_call: bool = False
    body: TypedBody | None = None


class Frontend:
    """Caches compiled instances, so that a helper that several modules use is compiled once."""

    def __init__(self, is_checked: bool, measures_coverage: bool = False) -> None:
        self.is_checked, self.measures_coverage = is_checked, measures_coverage
        self._instances: dict[tuple[Function, tuple[Any, ...]], Instance] = {}
        self._being_checked: set[Instance] = set()
        self._typing = _TypingContext(self)
        self.target = _TargetContext(self._typing, "cpu").subtarget(
            enable_nrt=False, error_model=callconv.create_error_model("numpy", _TargetContext(self._typing, "cpu"))
        )
        self._typing.refresh()
        self.target.refresh()

    def get_instance(self, function: Function, argument_types: tuple[Any, ...] = ()) -> Instance:
        *declared, result = function.layouts
        if function.role in (Role.KERNEL, Role.C_FUNCTION) and not all(function.layouts):
            raise CompileError(
                "every parameter and the result of a kernel or a C function need an exact type"
            ).add_location(*_get_location(function))
        parameters = tuple(
            get_numba_type(layout) if layout else types.unliteral(argument_types[index])
            for index, layout in enumerate(declared)
        )
        if (function, parameters) not in self._instances:
            symbol = function.symbol if function.role == Role.KERNEL else f"{function.symbol}.{len(self._instances)}"
            self._instances[function, parameters] = Instance(
                function, parameters, symbol, result and get_numba_type(result)
            )
        instance = self._instances[function, parameters]
        return instance if instance.result else self.compile_instance(instance)

    def compile_instance(self, instance: Instance) -> Instance:
        if instance.llvm_ir is None:
            try:
                with targetconfig.ConfigStack().enter(compiler.Flags()):
                    self._compile_body(instance)
            except CompileError:
                raise
            except Exception as error:
                file, line = _get_location(instance.function)
                raise make_compile_error(
                    error, file, getattr(getattr(error, "loc", None), "line", 0) or line
                ) from error
        return instance

    def _may_return_argument(
        self, function: Function, argument_types: tuple[Any, ...], argument_indexes: Collection[int]
    ) -> bool:
        if function.role == Role.EXTERNAL:
            return False
        callee = self.get_instance(function, (*argument_types, *[types.int64] * len(function.layouts)))
        if callee in self._being_checked:
            return False
        self._being_checked.add(callee)
        try:
            body = callee.body or self.compile_instance(callee).body
            return body is not None and body.may_return_argument(argument_indexes, self._may_return_argument)
        finally:
            self._being_checked.remove(callee)

    def _compile_body(self, instance: Instance) -> None:
        check_syntax(instance.function)
        function_ir = compiler.run_frontend(instance.function.source)
        resolve_constants(function_ir)
        function_ir = ssa.reconstruct_ssa(function_ir)
        function_ir._definitions = ir_utils.build_definitions(function_ir.blocks)
        typed = infer_types(self._typing, self.target, function_ir, instance.parameters, instance.result)
        instance.body = TypedBody(function_ir, typed.types)
        instance.body.check_accesses(self._may_return_argument)
        instance.result = types.unliteral(typed.result)
        function_ir = typed_passes.PreLowerStripPhis()._strip_phi_nodes(function_ir)
        function_ir._definitions = ir_utils.build_definitions(function_ir.blocks)
        postproc.PostProcessor(function_ir).run(emit_dels=False)
        description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            function_ir, typed.types, typed.result, typed.calls, self.target.mangler, False, False, ()
        )
        lower = _Lower(self, instance, description, function_ir)
        lower.lower_normal_function(description)
        instance.llvm_ir = str(lower.module)

    def get_function_type(self, instance: Instance) -> Any:
        result, *parameters = map(self.target.get_value_type, (instance.result, *instance.parameters))
        return llvm.FunctionType(llvm.LiteralStructType([result, WORD]), parameters)

    def resolve_operation(self, key: Any, operands: Any) -> Operation:
        """Return the operation for a call or an operator, if the language defines it for the types of `operands`."""
        key = _get_rule_key(key)
        if not isinstance(key, Function):
            return RULES[key](*operands) if key in RULES else None
        if key.role == Role.PRIMITIVE:
            return self._resolve_primitive(key, operands) if matches_primitive_signature(key, operands) else None
        if key.role in (Role.EXTERNAL, Role.C_FUNCTION):
            check_call(key, operands)
            primitive_rules.get_c_function_type(key)
            return get_numba_type(key.layouts[-1]), lambda emitter, *values: primitive_rules.call_by_name(
                emitter, key, values
            )
        return self._resolve_call(key, operands)

    def _resolve_primitive(self, primitive: Function, operands: Any) -> Operation:
        if primitive is primitives.attempt:
            return types.int64, self._resolve_call(operands[0].value, operands[1:], is_attempt=True)[1]
        operation = RULES[primitive](*operands)
        is_word_parameter = [layout == layouts.WORD for layout in primitive.layouts[:-1]] + [False] * len(operands)

        def emit(emitter: Emitter, *values: Any) -> Any:
            assert operation
            return operation[1](
                emitter,
                *(
                    emitter.to_word(value) if is_word else value
                    for value, is_word in zip(values, is_word_parameter, strict=False)
                ),
            )

        return operation and (operation[0], emit)

    def _resolve_call(self, function: Function, operands: Any, is_attempt: bool = False) -> tuple[Any, Any]:
        check_call(function, operands)
        defaults = [parameter.default for parameter in function.signature.parameters.values()][len(operands) :]
        operands = (*operands, *[types.int64] * len(defaults))
        callee = self.get_instance(function, operands)

        def emit(emitter: "_LowerEmitter", *values: Any) -> Any:
            all_values = (*values[is_attempt:], *(WORD(int(default)) for default in defaults))
            arguments = [
                emitter.convert_value(*item) for item in zip(all_values, operands, callee.parameters, strict=True)
            ]
            declared = self.get_function_type(callee)
            emitter.lower.instance.callees.append(callee)
            result, failure = emitter.unpack_values(emitter.call_named(callee.symbol, declared.return_type, *arguments))
            if not is_attempt:
                emitter.fail(failure)
            return failure if is_attempt else result

        return callee.result, emit


class _TypingContext(typing.Context):  # type: ignore[misc]
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        super().__init__()

    def load_additional_registries(self) -> None:
        """Skip the registries for NumPy, `math` and others, which kernels never use and which take seconds to load."""

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if operation := self._frontend.resolve_operation(function, arguments):
            return typing.signature(operation[0], *arguments)
        key = _get_rule_key(function)
        if _is_left_to_numba(key, arguments):
            with contextlib.suppress(errors.TypingError):
                if signature := super().resolve_function_type(function, arguments, keywords):
                    return signature
        if key == "getiter":
            raise UnlocatedError(f"{format_type(arguments[0])} is not iterable")
        name = _OPERATOR_NAMES.get(key) or getattr(getattr(key, "source", key), "__name__", None)
        if not name:
            raise UnlocatedError(f"{format_type(function)} is not callable")
        raise UnlocatedError(f"`{name}` cannot take ({', '.join(map(format_type, arguments))})")

    def resolve_setitem(self, *operands: Any) -> Any:
        return RULES[operator.setitem](*operands) and typing.signature(types.none, *operands)

    def resolve_getattr(self, owner: Any, name: str) -> Any:
        operation = None if name == "__call__" else lower_field_access(owner, name)
        return operation and operation[0]

    def resolve_setattr(self, owner: Any, name: str, value: Any) -> Any:
        return lower_field_access(owner, name, value) and typing.signature(types.none, owner, value)


def _get_rule_key(function: Any) -> Any:
    return function.value if isinstance(function, StaticType) else getattr(function, "typing_key", function)


def _is_left_to_numba(key: Any, operands: Any) -> bool:
    """Return whether numba implements the operation: loops, and indexing a tuple with a variable."""
    if key is operator.getitem:
        return isinstance(operands[0], types.BaseTuple) and is_number(operands[1])
    return key in _LOOP_BUILTINS or isinstance(key, str)


def _get_location(function: Function) -> tuple[str, int]:
    return function.source.__code__.co_filename, function.source.__code__.co_firstlineno


class _CallingConvention(callconv.MinimalCallConv):  # type: ignore[misc]
    def return_user_exc(self, builder: Any, *_: Any, **__: Any) -> None:
        """Turn numba's own checks, such as that of a tuple index, into DAMAGED failures."""
        Emitter(builder).emit_failure(b"a tuple index or range step is out of range")


class _TargetContext(cpu.CPUContext):  # type: ignore[misc]
    @property
    def call_conv(self) -> Any:
        return _CallingConvention(self)

    def get_function(self, key: Any, signature: Any, _firstcall: bool = True) -> Any:
        """Supply the iterators of spans to numba's `enumerate` and `zip`."""
        operation = RULES[key](*signature.args) if key in ("getiter", "iternext") else None
        if operation:
            return lambda builder, arguments, loc=None: operation[1](Emitter(builder), *arguments)
        return super().get_function(key, signature, _firstcall)

    def add_linking_libs(self, libraries: Any) -> None:
        if libraries:
            raise UnlocatedError("kernels cannot use functions that numba implements in Python")

    def load_additional_registries(self) -> None:
        from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401


class _LowerEmitter(Emitter):
    def __init__(self, lower: "_Lower", arguments: Any = ()) -> None:
        super().__init__(lower.builder, lower.frontend.is_checked, f"{Path(lower.loc.filename).name}:{lower.loc.line}")
        self.lower, self._arguments = lower, arguments

    def get_constant_argument(self, index: int) -> Any:
        return self._get_constant_value(self._arguments[index])

    def _get_constant_value(self, variable: Any) -> Any:
        source = ir_utils.guard(ir_utils.get_definition, self.lower.func_ir, variable)
        if isinstance(source, ir.Expr) and source.op == "build_tuple":
            return tuple(map(self._get_constant_value, source.items))
        if not isinstance(source, ir.Const | ir.Global):
            raise UnlocatedError("the argument must be a literal or a global constant")
        return source.value.value if isinstance(source.value, Constant) else source.value

    def convert_value(self, value: Any, source_type: Any, target_type: Any) -> Any:
        return (
            value
            if isinstance(target_type, StructType)
            else self.lower.context.cast(self.builder, value, source_type, target_type)
        )


class _NullCodeLibrary:
    """Replaces numba's code library, which would compile and load each function separately."""

    def create_ir_module(self, name: str) -> Any:
        return llvm.Module(name)


class _Lower(lowering.Lower):  # type: ignore[misc]
    def __init__(self, frontend: Frontend, instance: Instance, *function: Any) -> None:
        self.frontend, self.instance = frontend, instance
        super().__init__(frontend.target, _NullCodeLibrary(), *function)
        self.loc = self.func_ir.loc

    def setup_function(self, _: Any) -> None:
        self.function = add_function(self.module, self.instance.symbol, self.frontend.get_function_type(self.instance))
        if self.instance.function.role == Role.INLINED:
            self.function.attributes.add("alwaysinline")
        self.entry_block = self.function.append_basic_block("entry")
        self.builder = llvm.IRBuilder(self.entry_block)
        self._lines = LineTable(self.function, self.instance.function)
        self._lines.set_line(self.builder, self._lines.first_line)

    def extract_function_arguments(self) -> None:
        self.fnargs = self.function.args

    def pre_block(self, block: Any) -> None:
        """Allocate the variables of `block` first, since one may be read in a block that is lowered before its
        definition.
        """
        self._cur_ir_block, self._line = block, 0
        for variable in (item for statement in block.body for item in statement.list_vars()):
            self._alloca_var(variable.name, self.typeof(variable.name))

    def storevar(self, value: Any, name: str, argidx: Any = None) -> None:
        if name in self._singly_assigned_vars:
            self._blk_local_varmap[name] = value
        else:
            self.builder.store(value, self.varmap[name])

    def _emit_operation(self, operation: Operation, variables: Any, result_type: Any = types.none) -> Any:
        assert operation
        emitter = _LowerEmitter(self, variables)
        result = operation[1](emitter, *(self.loadvar(variable.name) for variable in variables))
        return POINTER(None) if operation[0] == types.none else emitter.convert_value(result, operation[0], result_type)

    def _get_types(self, variables: Any) -> list[Any]:
        return [self.typeof(variable.name) for variable in variables]

    def lower_block(self, block: Any) -> None:
        self.pre_block(block)
        for statement in block.body:
            self.loc = statement.loc
            with locate_errors(self.loc.filename, self.loc.line):
                self.lower_inst(statement)

    def lower_inst(self, statement: Any) -> None:
        if statement.loc.line and statement.loc.line != self._line:
            self._line = statement.loc.line
            self._lines.set_line(self.builder, self._line)
            if self.frontend.measures_coverage:
                emit_coverage_probe(Emitter(self.builder), f"{get_source_path(self.instance.function)}:{self._line}")
        if isinstance(statement, ir.Return):
            value, source_type = self.loadvar(statement.value.name), self.typeof(statement.value.name)
            emitter = _LowerEmitter(self)
            emitter.emit_return(emitter.convert_value(value, source_type, self.instance.result), WORD(0))
        elif isinstance(statement, ir.SetItem):
            variables = (statement.target, statement.index, statement.value)
            self._emit_operation(RULES[operator.setitem](*self._get_types(variables)), variables)
        elif isinstance(statement, ir.SetAttr):
            owner, value = self._get_types((statement.target, statement.value))
            self._emit_operation(lower_field_access(owner, statement.attr, value), (statement.target, statement.value))
        else:
            super().lower_inst(statement)

    def lower_assign(self, result_type: Any, statement: Any) -> Any:
        source = statement.value
        if isinstance(source, ir.Global) and isinstance(source.value, Constant):
            return source.value.emit(_LowerEmitter(self))
        return super().lower_assign(result_type, statement)

    def lower_expr(self, result_type: Any, expression: Any) -> Any:
        kind, operation, variables = expression.op, None, []
        if kind == "getattr":
            variables = [expression.value]
            operation = lower_field_access(self.typeof(expression.value.name), expression.attr)
        elif kind == "call":
            variables = expression.args
            operation = self.frontend.resolve_operation(self.typeof(expression.func.name), self._get_types(variables))
        elif kind in ("binop", "inplace_binop"):
            variables = [expression.lhs, expression.rhs]
            operation = self.frontend.resolve_operation(expression.fn, self._get_types(variables))
        elif kind in ("unary", "getitem"):
            variables = [expression.value, expression.index] if kind == "getitem" else [expression.value]
            operation = self.frontend.resolve_operation(expression.fn, self._get_types(variables))
        return (
            self._emit_operation(operation, variables, result_type)
            if operation
            else super().lower_expr(result_type, expression)
        )
