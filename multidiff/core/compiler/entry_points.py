"""Wrappers around kernels: entry points for Python and C, CPU dispatchers and machine-specific functions."""

from collections.abc import Collection, Iterator
from typing import Any

from llvmlite import ir

from multidiff.core.compiler.emitter import Emitter, add_function
from multidiff.core.compiler.frontend import Frontend, Instance
from multidiff.core.compiler.lines import LineTable
from multidiff.core.compiler.primitives import MACHINE_PREFIX, ON_STACK, TAIL_CALL_TAG, get_c_function_type
from multidiff.core.compiler.types import BIT, BYTE, POINTER, WORD
from multidiff.core.support.processor import is_x86_64_v3_supported

BASELINE_SUFFIX, VECTOR_SUFFIX = ".baseline", ".v3"


def _define_function(module: Any, name: str, function_type: Any) -> Emitter:
    return Emitter(ir.IRBuilder(add_function(module, name, function_type).append_basic_block()))


def _call_instance(emitter: Emitter, frontend: Frontend, instance: Instance, arguments: Any, suffix: str = "") -> Any:
    return emitter.call_named(instance.symbol + suffix, frontend.get_function_type(instance).return_type, *arguments)


def _get_member_types(llvm_type: Any) -> Any:
    return (
        [llvm_type.element] * llvm_type.count
        if isinstance(llvm_type, ir.ArrayType)
        else getattr(llvm_type, "elements", None)
    )


def _load_from_words(emitter: Emitter, llvm_type: Any, slots: Iterator[Any]) -> Any:
    if _get_member_types(llvm_type):
        value = llvm_type(ir.Undefined)
        for index, part in enumerate(_get_member_types(llvm_type)):
            value = emitter.insert_value(value, _load_from_words(emitter, part, slots), index)
        return value
    word = emitter.load(next(slots))
    return emitter.inttoptr(word, POINTER) if llvm_type == POINTER else emitter.narrow_value(word, llvm_type)


def _store_to_words(emitter: Emitter, value: Any, slots: Iterator[Any]) -> None:
    if not _get_member_types(value.type):
        emitter.store(emitter.ptrtoint(value, WORD) if value.type == POINTER else emitter.to_word(value), next(slots))
    for part in emitter.unpack_values(value) if _get_member_types(value.type) else ():
        _store_to_words(emitter, part, slots)


def define_entry(module: Any, frontend: Frontend, kernel: Instance) -> None:
    emitter = _define_function(module, kernel.function.entry_symbol, ir.FunctionType(WORD, [WORD.as_pointer()]))

    def iterate_slots() -> Iterator[Any]:
        return (emitter.gep(emitter.function.args[0], [WORD(index)]) for index in range(1 << 8))

    inputs = iterate_slots()
    call = _call_instance(
        emitter,
        frontend,
        kernel,
        [_load_from_words(emitter, llvm_type, inputs) for llvm_type in frontend.get_function_type(kernel).args],
    )
    call.attributes.add("noinline")
    result, failure = emitter.unpack_values(call)
    _store_to_words(emitter, result, iterate_slots())
    emitter.ret(failure)


def define_c_function(module: Any, frontend: Frontend, body: Instance) -> None:
    declared = get_c_function_type(body.function)
    emitter = _define_function(module, body.function.symbol, declared)
    table = LineTable(emitter.function, body.function)
    table.set_line(emitter.builder, table.first_line)
    arguments = [emitter.widen_value(*pair) for pair in zip(emitter.function.args, body.function.layouts, strict=False)]
    result, failure = emitter.unpack_values(_call_instance(emitter, frontend, body, arguments))
    is_void = declared.return_type == ir.VoidType()
    if frontend.compile_instance(body).has_tail_call:
        with emitter.if_then(emitter.icmp_signed("<", failure, WORD(0))):
            successor = emitter.inttoptr(emitter.xor(failure, WORD(TAIL_CALL_TAG)), declared.as_pointer())
            forwarded_result = emitter.call(successor, emitter.function.args, tail="musttail")
            emitter.ret_void() if is_void else emitter.ret(forwarded_result)
    emitter.ret_void() if is_void else emitter.ret(emitter.narrow_value(result, declared.return_type))


def define_dispatcher(module: Any, frontend: Frontend, kernel: Instance) -> None:
    emitter = _define_function(module, kernel.symbol, frontend.get_function_type(kernel))
    detector = frontend.get_instance(is_x86_64_v3_supported)  # type: ignore[arg-type]
    with emitter.if_then(emitter.extract_value(_call_instance(emitter, frontend, detector, ()), 0)):
        emitter.ret(_call_instance(emitter, frontend, kernel, emitter.function.args, VECTOR_SUFFIX))
    emitter.ret(_call_instance(emitter, frontend, kernel, emitter.function.args, BASELINE_SUFFIX))


def define_omitted_kernel(module: Any, frontend: Frontend, kernel: Instance) -> None:
    """Define a failing body for a kernel of another machine, or one that a stub omits.

    Only damaged input reaches it.
    """
    _define_function(module, kernel.symbol, frontend.get_function_type(kernel)).emit_failure(
        b"this build omits the required decoder"
    )


def _define_call_on_stack(module: Any, name: str) -> None:
    """A variable-sized `alloca` forces a frame pointer, which lets unwinders cross from one stack to the other."""
    emitter = _define_function(module, name, ir.FunctionType(WORD, [WORD] * 3))
    # Optimisation would remove the `alloca`, and with it the frame pointer.
    emitter.function.attributes.add("noinline")
    emitter.function.attributes.add("optnone")
    stack_top, callback, context = emitter.function.args
    saved_stack = emitter.call_named("llvm.stacksave.p0", POINTER)
    emitter.store(
        emitter.alloca(BYTE, emitter.and_(emitter.ptrtoint(saved_stack, WORD), WORD(1))), emitter.alloca(POINTER)
    )
    emitter.call_named(
        "llvm.stackrestore.p0", ir.VoidType(), emitter.inttoptr(emitter.and_(stack_top, WORD(-16)), POINTER)
    )
    result = emitter.call(emitter.inttoptr(callback, ir.FunctionType(WORD, [WORD]).as_pointer()), [context])
    emitter.call_named("llvm.stackrestore.p0", ir.VoidType(), saved_stack)
    emitter.ret(result)


def define_machine_function(
    module: Any, name: str, target_properties: Collection[str], argument_count: int, result_count: int
) -> None:
    """Define `call_on_stack`, a predicate such as `is_machine` or, if `result_count` is not 0, an `assembly`."""
    description = name.removeprefix(MACHINE_PREFIX)
    if description == ON_STACK:
        _define_call_on_stack(module, name)
        return
    if not result_count:
        _define_function(module, name, ir.FunctionType(BIT, [])).ret(BIT(description in target_properties))
        return
    required_machine, text, constraints = bytes.fromhex(description).decode().split("|")
    emitter = _define_function(module, name, ir.FunctionType(ir.ArrayType(WORD, result_count), [WORD] * argument_count))
    words = [WORD(0)] * result_count
    if required_machine in target_properties:
        returned = ir.LiteralStructType([WORD] * result_count) if result_count > 1 else WORD
        assembly_result = emitter.asm(
            ir.FunctionType(returned, [WORD] * argument_count), text, constraints, emitter.function.args, True
        )
        words = emitter.unpack_values(assembly_result) if result_count > 1 else [assembly_result]
    result = emitter.function.function_type.return_type(ir.Undefined)
    for index, word in enumerate(words):
        result = emitter.insert_value(result, word, index)
    emitter.ret(result)
