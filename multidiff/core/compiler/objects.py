"""Compiling the kernels of one module into object files for a machine."""

import functools
import importlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from llvmlite import binding as llvm
from llvmlite import ir

from multidiff.core.compiler import entry_points, lines
from multidiff.core.compiler.frontend import Frontend, Instance
from multidiff.core.compiler.machines import MACHINES, Machine
from multidiff.core.compiler.primitives import ENCODING, MACHINE_PREFIX, WINDOWS
from multidiff.core.compiler.sources import get_root_functions
from multidiff.core.language.functions import Role

_VECTOR_PROCESSOR = "x86-64-v3"
_SIZE_OPTIMISED_MODULES = tuple(
    f"multidiff.core.{name}"
    for name in ("loader.", "cache.", "system.", "support.text", "support.fail", "storage.index_", "codecs.elf.decoder")
)
"""These modules are optimised for size: every packed library carries them, and they take little time."""
_FUNCTION = re.compile(r'^(define [^@]*@("[^"]*"|[\w.]+)\(.*?)((?: !\w+ !\d+)* \{)$', re.MULTILINE)
_SHARED_DATA = re.compile(r'^(@("[^"]*"|[\w.]+) = (?:weak|linkonce_odr) .*?)((?:, align \d+)?)$', re.MULTILINE)

_get_frontend = functools.cache(Frontend)


def compile_module(
    name: str, machine_name: str, is_checked: bool, as_text: bool, is_absent: bool, coverage_log: str
) -> list[bytes]:
    """Return object files. With `as_text`, return LLVM IR for clang to instrument, whose first line names the CPU."""
    frontend, wrappers = _get_frontend(is_checked, bool(coverage_log)), ir.Module()
    source, machine = importlib.import_module(name), MACHINES[machine_name]
    variants: dict[tuple[str, str, str], list[Instance]] = defaultdict(list)
    baseline = variants[machine.baseline, "", ""]
    for function in get_root_functions(source):
        instance = frontend.get_instance(function)
        if function.role == Role.C_FUNCTION:
            entry_points.define_c_function(wrappers, frontend, instance)
        else:
            entry_points.define_entry(wrappers, frontend, instance)
        if is_absent or function.machine not in (None, machine.processor):
            entry_points.define_omitted_kernel(wrappers, frontend, instance)
        elif function.is_vectorised and machine.processor == "x86_64":
            entry_points.define_dispatcher(wrappers, frontend, instance)
            variants[machine.baseline, "", entry_points.BASELINE_SUFFIX].append(instance)
            variants[_VECTOR_PROCESSOR, "", entry_points.VECTOR_SUFFIX].append(instance)
        else:
            variants[machine.baseline, function.features, ""].append(instance)
    objects, target_properties = [], [machine.processor, *[WINDOWS] * machine.is_windows]
    target_properties += [ENCODING] * getattr(source, "IS_ENCODING", False)
    for (processor, features, suffix), roots in variants.items():
        module = _link_instances(
            frontend, roots, wrappers if roots is baseline else ir.Module(), target_properties, suffix, coverage_log
        )
        # The baseline variant is optimised for size: few CPUs lack AVX2, but every packed library carries it.
        optimises_size = suffix == entry_points.BASELINE_SUFFIX or name.startswith(_SIZE_OPTIMISED_MODULES)
        for attribute in ("optsize", "minsize") if optimises_size else ():
            for defined in (item for item in module.functions if not item.name.startswith(MACHINE_PREFIX)):
                defined.add_function_attribute(attribute)
        objects.append(_emit_object(module, machine, processor, features, as_text))
    return objects


def _collect_instances(frontend: Frontend, roots: Iterable[Instance]) -> Iterator[Instance]:
    pending, seen = list(roots), set(roots)
    while pending:
        yield (instance := frontend.compile_instance(pending.pop()))
        for callee in instance.callees:
            if callee not in seen and callee.function.role != Role.KERNEL:
                seen.add(callee)
                pending.append(callee)


def _link_instances(
    frontend: Frontend,
    roots: list[Instance],
    wrappers: ir.Module,
    target_properties: list[str],
    suffix: str,
    coverage_log: str,
) -> llvm.ModuleRef:
    module, instances = llvm.parse_assembly(str(wrappers)), list(_collect_instances(frontend, roots))
    for instance in instances:
        module.link_in(llvm.parse_assembly(instance.llvm_ir))
    bodies = ir.Module()
    for declared in [item for item in module.functions if item.name.startswith(MACHINE_PREFIX)]:
        result, *parameters = declared.global_value_type.elements
        entry_points.define_machine_function(
            bodies, declared.name, target_properties, len(parameters), result.is_array and result.element_count
        )
    if coverage_log:
        lines.define_coverage_logger(bodies, coverage_log)
    module.link_in(llvm.parse_assembly(str(bodies)))
    defined = [item.name for item in bodies.functions if item.blocks]
    for name in [*defined, *(item.symbol for item in instances if item.function.role != Role.KERNEL)]:
        module.get_function(name).linkage = "internal"
    for variable in module.global_variables:
        if variable.name.startswith(("table.", "global.")):
            variable.visibility = "hidden"
        elif variable.name.startswith("constant."):
            variable.linkage = "private"
    for root in roots if suffix else ():
        module.get_function(root.symbol).name += suffix
    module.verify()
    return module


def _add_comdats(module: llvm.ModuleRef) -> llvm.ModuleRef:
    """Add comdats, which llvmlite lacks, so that the linker drops unused functions and deduplicates shared data."""
    text = str(module)
    groups = [f"${name} = comdat nodeduplicate\n" for _, name, _ in _FUNCTION.findall(text)]
    groups += [f"${name} = comdat any\n" for _, name, _ in _SHARED_DATA.findall(text)]
    return llvm.parse_assembly(_SHARED_DATA.sub(r"\1, comdat\3", _FUNCTION.sub(r"\1 comdat\3", text)) + "".join(groups))


def _emit_object(module: llvm.ModuleRef, machine: Machine, processor: str, features: str, as_text: bool) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    module.triple = machine.triple
    target = llvm.Target.from_triple(module.triple).create_target_machine(processor, features, 3, "pic", "small")
    module.data_layout = str(target.target_data)
    if as_text:
        return f"; {processor} {features}\n{module}".encode()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = True
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(target.emit_object(_add_comdats(module)))
