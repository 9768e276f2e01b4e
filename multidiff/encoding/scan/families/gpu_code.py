"""Groups GPU code into families: bare code objects, and host files that each hold the code for one GPU."""

from collections.abc import Hashable, Mapping, Sequence

from multidiff.encoding.scan.families.candidate import FamilyCandidate, are_distinct, group_files
from multidiff.runtime.containers.model import ContainerKind
from multidiff.runtime.targets.compatibility import Code, get_file_code, parse_code, rank_compatible_code
from multidiff.runtime.targets.names import GPU_PLATFORMS, get_device, parse_target
from multidiff.runtime.targets.path_names import find_gpu_names, get_gpu_role

_CodesByFile = Mapping[FamilyCandidate, frozenset[Code]]
"""The code that distinguishes each file from its siblings."""


def assign_code_object_families(files: Sequence[FamilyCandidate]) -> None:
    for file in files:
        file.target = _determine_target(file)
    files_with_target = [file for file in files if file.target]
    for role, siblings in group_files(files_with_target, lambda file: get_gpu_role(file.name)).items():
        _join_by_role(_get_code_object_codes(siblings), ("gpu", role))
    # Target-independent code, such as a device library, is needed in addition to the others and does not replace them.
    inputs = [
        file
        for file in files_with_target
        if file.is_explicit_input and not file.family and file.target != file.identity.triple
    ]
    for kernels, siblings in group_files(inputs, lambda file: file.kernels).items():
        _join_inputs(_get_code_object_codes(siblings), ("gpu inputs", kernels))
    for file in files_with_target:
        file.family = file.family or ("alone", file.name)


def assign_host_file_families(files: Sequence[FamilyCandidate]) -> None:
    """Assign families to host files. Their entries carry the targets, and their host code must have equal exports."""
    # One GPU's kernels may be spread over several kpack files, one per feature set or generic target.
    files = [file for file in files if file.containers[0].kind != ContainerKind.KPACK]
    for role, same_role_files in group_files(files, lambda file: get_gpu_role(file.name)).items():
        for interface, siblings in group_files(same_role_files, _get_host_interface).items():
            _join_by_role(_get_host_file_codes(siblings), ("holders", role, interface))
    inputs = [file for file in files if file.is_explicit_input and not file.family]
    for interface, same_interface_files in group_files(inputs if len(inputs) > 1 else [], _get_host_interface).items():
        for kernels, siblings in group_files(
            _get_host_file_codes(same_interface_files), lambda file: file.kernels
        ).items():
            _join_inputs(_get_host_file_codes(siblings), ("holder inputs", interface, kernels))


def _determine_target(file: FamilyCandidate) -> str | None:
    header_target = file.identity.target
    gpu_names = find_gpu_names(file.name)
    named_target = gpu_names[-1].lower() if gpu_names else None
    if (
        named_target
        and parse_target(named_target).platform != parse_target(header_target or file.identity.triple or "").platform
    ):
        named_target = None
    if not file.destination:
        return header_target or named_target or file.identity.triple
    # A link such as gfx90a.bc -> tahiti.bc declares that the code supports one more target.
    return (
        (header_target or named_target)
        if named_target and gpu_names == find_gpu_names(file.destination.name)
        else named_target
    )


def _get_host_interface(file: FamilyCandidate) -> Hashable:
    return file.identity.machine, file.exports.primary_symbols, file.exports.weak_functions


def _get_code_object_codes(siblings: Sequence[FamilyCandidate]) -> _CodesByFile:
    return {file: frozenset({get_file_code(str(file.target), file.identity.suffix == "bc")}) for file in siblings}


def _get_host_file_codes(siblings: Sequence[FamilyCandidate]) -> _CodesByFile:
    """Return each file's distinguishing code, or nothing unless each file is for one GPU.

    Code that all siblings hold, such as nvcc's link stub, is ignored.
    """
    common_codes = frozenset.intersection(*(file.entry_codes for file in siblings))
    codes_by_file = {file: file.entry_codes - common_codes or common_codes for file in siblings}
    devices = [{get_device(parse_code(code)) for code in codes} for codes in codes_by_file.values()]
    is_one_gpu_per_file = all(
        len(file_devices) == 1 and file_devices.pop().platform in GPU_PLATFORMS for file_devices in devices
    )
    return codes_by_file if is_one_gpu_per_file and len(set(codes_by_file.values())) > 1 else {}


def _find_superseding_files(file: FamilyCandidate, codes_by_file: _CodesByFile) -> list[FamilyCandidate]:
    """Return the siblings that are built for a GPU on which `file` would also run."""
    return [
        sibling
        for sibling, codes in codes_by_file.items()
        if codes != codes_by_file[file]
        and any(rank_compatible_code(get_device(parse_code(code)), codes_by_file[file]) for code in codes)
    ]


def _join_by_role(codes_by_file: _CodesByFile, family: Hashable) -> None:
    """Put files whose paths differ only in a GPU name into `family`, unless selection would then lose a kernel."""
    for file in codes_by_file:
        if all(
            file.kernels <= sibling.kernels or not sibling.kernels
            for sibling in _find_superseding_files(file, codes_by_file)
        ):
            file.family = family


def _join_inputs(codes_by_file: _CodesByFile, family: Hashable) -> None:
    """Put explicit inputs such as `a.o b.o c.o` into `family`. If their kernels are unknown, none may supersede
    another.
    """
    if are_distinct(list(codes_by_file.values())) and all(
        file.kernels or not _find_superseding_files(file, codes_by_file) for file in codes_by_file
    ):
        for file in codes_by_file:
            file.family = family
