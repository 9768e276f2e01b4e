"""Detects audit modules (LD_AUDIT), which can redirect any symbol when the dynamic loader binds it."""

from multidiff.core.language import kernel
from multidiff.core.loader.process.binding import find_glibc_function
from multidiff.core.loader.process.startup import AT_BASE, find_debug_record
from multidiff.core.loader.process.symbols import find_symbol, get_tag_value
from multidiff.core.system.process import is_variable_enabled

_DT_DEPAUDIT, _DT_AUDIT = 0x6FFFFEFB, 0x6FFFFEFC
_FIRST_VERSION_WITH_NAMESPACES = 2


@kernel
def may_have_audit_module(vector: int) -> bool:
    """`vector` is the address of the auxiliary vector."""
    record = find_debug_record(vector)
    # glibc 2.35 added this function, and the list of namespaces. Each audit module has a namespace of its own.
    if not find_glibc_function("_dl_find_object", vector):
        program = record.first.dynamic
        has_tag = get_tag_value(program, _DT_AUDIT) != 0 or get_tag_value(program, _DT_DEPAUDIT) != 0
        # AT_BASE is 0 if the dynamic loader was run as a command, which accepts `--audit`.
        return has_tag or is_variable_enabled("LD_AUDIT") or not get_tag_value(vector, AT_BASE)
    while record.version >= _FIRST_VERSION_WITH_NAMESPACES and record.next_namespace:
        record = record.next_namespace
        if record.first and find_symbol(record.first.bias, record.first.dynamic, "la_version"):
            return True
    return False
