"""Describes standalone cubins and AMDGPU code objects from their ELF headers, without a search for containers."""

from collections import Counter
from collections.abc import Sequence

from multidiff.encoding.scan.identity import identify_file
from multidiff.inspection.model import InspectedFile, SizeBreakdown, TargetCode
from multidiff.packing.host import NOT_LINKED
from multidiff.packing.outcomes import Staying
from multidiff.runtime.formats import elf
from multidiff.runtime.ranges import Bytes
from multidiff.runtime.targets.compatibility import Code
from multidiff.runtime.targets.path_names import get_gpu_role


def is_code_object(header: Bytes) -> bool:
    """Return whether the first bytes of a file, `header`, are those of an ELF file for a GPU."""
    image = elf.parse(memoryview(header)[: elf.HEADER_SIZE])
    return bool(image and image.machine in (elf.EM_CUDA, elf.EM_AMDGPU))


def list_unrelated_names(names: Sequence[str]) -> set[str]:
    """Return the `names` that differ from all others in more than a GPU's name. Such a file belongs to no family."""
    roles = list(map(get_gpu_role, names))
    role_counts = Counter(roles)
    return {name for name, role in zip(names, roles, strict=True) if role_counts[role] == 1}


def describe_code_object(name: str, data: memoryview, zipped_size: int) -> InspectedFile:
    """Describe the code object `data`, which belongs to no family."""
    size, empty = len(data), SizeBreakdown()
    code = TargetCode(Code(str(identify_file(data).target)), name, None, size, size)
    unmovable = [Staying(size, NOT_LINKED)]
    return InspectedFile(name, size, zipped_size, [code], sizes=empty, zipped_sizes=empty, unmovable_code=unmovable)
