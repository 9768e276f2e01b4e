"""Rejecting unsupported Python syntax, before numba compiles it with its own semantics."""

import ast
import builtins
import functools
import linecache

from multidiff.core.compiler.diagnostics import CompileError
from multidiff.core.language.functions import Function

_BUILT_INS = ("abs", "bool", "divmod", "enumerate", "int", "len", "max", "min", "ord", "range", "zip")
_ALLOWED = (
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Pass, ast.Return),
    *(ast.If, ast.For, ast.While, ast.Break, ast.Continue),
    *(ast.Name, ast.Constant, ast.Tuple, ast.Attribute, ast.Subscript, ast.Slice, ast.Call),
    *(ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.NamedExpr),
)
_UNSUPPORTED_SYNTAX = {
    "floats, so no `/`: use `//`": (ast.Div,),
    "`**`: use `<<`, or compute it in a global constant": (ast.Pow,),
    "`@`": (ast.MatMult,),
    "`is`: a null struct is false, and `address_of` compares identity": (ast.Is, ast.IsNot),
    "lists, sets or dictionaries: use a tuple or a span": (ast.List, ast.Set, ast.Dict),
    "comprehensions: write a loop": (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    "exceptions: use `require` and `attempt`": (ast.Assert, ast.Raise, ast.Try),
    "inner functions": (ast.Lambda, ast.FunctionDef),
    "`global`: use a `Global` struct": (ast.Global, ast.Nonlocal),
    "keyword arguments": (ast.keyword,),
    "`*` before a value": (ast.Starred,),
    "f-strings": (ast.JoinedStr,),
}


@functools.cache
def _parse_definitions(file: str) -> dict[int, ast.FunctionDef]:
    functions = (
        node for node in ast.parse("".join(linecache.getlines(file))).body if isinstance(node, ast.FunctionDef)
    )
    return {node.decorator_list[0].lineno: node for node in functions if node.decorator_list}


def _find_unsupported_feature(node: ast.AST, function: Function) -> str | None:
    parts = (node, getattr(node, "op", None), *getattr(node, "ops", ()))
    for name, kinds in _UNSUPPORTED_SYNTAX.items():
        if any(isinstance(part, kinds) for part in parts):
            return name
    if isinstance(node, ast.stmt | ast.expr) and not isinstance(node, _ALLOWED):
        return f"`{type(node).__name__.lower()}`"
    if isinstance(node, ast.Constant) and isinstance(node.value, float | complex):
        return "floats"
    if isinstance(node, ast.Slice) and node.step:
        return "slices with a step"
    if isinstance(node, ast.While) and any(isinstance(part, ast.NamedExpr) for part in ast.walk(node.test)):
        return "`:=` in the condition of a `while`"
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        name, source = node.func.id, function.source
        is_shadowed = name in source.__globals__ or name in source.__code__.co_varnames
        if hasattr(builtins, name) and not is_shadowed and name not in _BUILT_INS:
            return f"`{name}`: the built-in functions are {', '.join(_BUILT_INS)}"
    return None


def check_syntax(function: Function) -> None:
    code = function.source.__code__
    definition = _parse_definitions(code.co_filename).get(code.co_firstlineno)
    if not definition:
        raise CompileError(f"compiled function `{code.co_name}` must be defined at module level").add_location(
            code.co_filename, code.co_firstlineno
        )
    for node in (node for statement in definition.body for node in ast.walk(statement)):
        if feature := _find_unsupported_feature(node, function):
            raise CompileError(f"kernels have no {feature}").add_location(code.co_filename, node.lineno)  # type: ignore[attr-defined]
