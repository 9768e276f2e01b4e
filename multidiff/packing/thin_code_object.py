"""Decides whether `thin` may remove a file that is all GPU code, such as a cubin or an AMDGPU code object."""

import dataclasses

from multidiff.encoding.scan.bare_code import read_elf_file
from multidiff.encoding.scan.identity import Identity, identify_file
from multidiff.packing.batch import Library
from multidiff.packing.outcomes import Outcome, Staying
from multidiff.packing.target_filter import TargetFilter
from multidiff.runtime.options import format_option
from multidiff.runtime.targets import amd
from multidiff.runtime.targets.compatibility import Code
from multidiff.runtime.targets.names import Platform, parse_target

NOTHING_TO_DROP = "it has no code for other GPUs"
_CODE_OBJECT_SUFFIXES = ("cubin", "hsaco")


def thin_code_object(library: Library, target_filter: TargetFilter, remove_files: bool) -> Outcome | None:
    """Return None unless `library` is all GPU code. It writes nothing: the traversal performs a removal."""
    data = library.get_input_file().map()
    identity = identify_file(data)
    if not identity.is_gpu_code or not identity.target:
        return None
    if target_filter.is_needed(Code(identity.target)):
        return library.make_unchanged_outcome(NOTHING_TO_DROP)
    obstacle = _find_removal_obstacle(library, data, identity)
    if remove_files and not obstacle:
        return Outcome(library.relative_path, len(data), 0, dropped_size=len(data), is_removed=True)
    cause = f"but {obstacle}" if obstacle else f"and only {format_option('remove_files', True)} removes files"
    reason = f"it is all code for another GPU, {cause}"
    outcome = library.make_unchanged_outcome(reason, [Staying(len(data), reason)])
    return dataclasses.replace(outcome, removable_size=0 if obstacle else library.stored_size)


def _find_removal_obstacle(library: Library, data: memoryview, identity: Identity) -> str | None:
    if identity.suffix not in _CODE_OBJECT_SUFFIXES:
        return "it is not a cubin or a code object"
    target = parse_target(str(identity.target))
    if target.platform == Platform.AMD and not amd.is_known_processor(target.processor):
        # A new generic target may cover a GPU that is known.
        return f"its target {identity.target} is unknown"
    _, size = read_elf_file(data)
    if not size or any(data[size:]):
        return "it is damaged, or other data follows the code"
    if not library.is_removable:
        return "it is an input itself, or a link outside the input leads to it"
    return None
