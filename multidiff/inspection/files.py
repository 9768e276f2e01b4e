"""Describes files on disk: their device code, and what `pack` and `strip` could remove from them."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from multidiff.encoding.scan import nested_archives
from multidiff.encoding.scan.file_scan import ScannedFile, scan_files
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.scan.inputs import InputFile
from multidiff.inspection.archives import describe_stores, list_archived_codes, list_container_codes
from multidiff.inspection.code_objects import describe_code_object, is_code_object, list_unrelated_names
from multidiff.inspection.estimation.packed_size import measure_loader
from multidiff.inspection.model import FileSource, InspectedFile, MovableCode, SizeBreakdown, TargetCode
from multidiff.inspection.size_breakdown import measure_breakdown
from multidiff.packing.host import NOT_LINKED, ContainersByReason, Unpackable, analyze_host
from multidiff.packing.libraries.conda_prefix import exclude_stored_prefix
from multidiff.packing.libraries.library import WOULD_NOT_SHRINK
from multidiff.packing.outcomes import Staying
from multidiff.runtime import packed
from multidiff.runtime.hosts.elf.file import LinkedElf
from multidiff.runtime.limits import MIB
from multidiff.runtime.parallel import ProgressMeter, map_in_order
from multidiff.runtime.targets.compatibility import get_file_code

_MAX_LOADER_SIZE = MIB
"""An upper bound, which avoids loading the loader for most libraries."""


def describe_files(sources: Sequence[FileSource], threads: int, meter: ProgressMeter) -> list[InspectedFile]:
    """Describe `sources`, which are shipped together, in order. `meter` advances by each file's size."""
    descriptions = _describe_code_objects(sources, meter)
    remaining = {source.file: source for source in sources if source.file not in descriptions}
    with ForeignReader() as foreign:
        scans = scan_files(list(remaining), foreign, threads=1)
    stores = describe_stores(
        [scan.input for scan in scans if scan.input.size and scan.family_candidate.identity.machine]
    )

    def describe(scan: ScannedFile) -> InspectedFile:
        source = remaining[scan.input]
        file = stores.get(scan.input) or _describe_scanned_file(scan, source)
        if file.sizes is None:
            containers = file.movable_code.containers if file.movable_code else ()
            sizes, zipped_sizes = measure_breakdown(source, [container.byte_range for container in containers])
            file = file._replace(sizes=sizes, zipped_sizes=zipped_sizes)
        meter.advance(file.size)
        return file._replace(zipped_size=source.zipped_size, is_compressed=source.compression.is_compressed)

    descriptions |= zip(remaining, map_in_order(describe, scans, threads), strict=True)
    return _exclude_tiny_libraries([descriptions[source.file] for source in sources])


def _describe_code_objects(sources: Sequence[FileSource], meter: ProgressMeter) -> dict[InputFile, InspectedFile]:
    """Describe the code objects that need no scan: those with no sibling, and no symlink that may lead to them."""
    unrelated_names = list_unrelated_names([source.file.name for source in sources])
    link_targets = {posixpath.basename(source.file.link) for source in sources if source.file.link}
    descriptions = {}
    for file, zipped_size, compression, _ in sources:
        is_linked = posixpath.basename(file.name) in link_targets
        if file.size and file.relative_name and file.name in unrelated_names and not is_linked:
            data = file.map()
            if is_code_object(data):
                description = describe_code_object(file.name, data, zipped_size)
                descriptions[file] = description._replace(is_compressed=compression.is_compressed)
                meter.advance(file.size)
    return descriptions


def _describe_scanned_file(scan: ScannedFile, source: FileSource) -> InspectedFile:
    name, size, loose = scan.input.name, scan.input.size, scan.family_candidate
    data = scan.input.map() if size else memoryview(b"")
    is_packed = bool(loose.identity.machine and packed.parse_packed_file(data))
    if is_packed or (scan.is_nested_archive and nested_archives.detect_archive_kind(data) == nested_archives.MULTIDIFF):
        return InspectedFile(name, size, None, list_archived_codes(scan.input), is_packed, is_packed=is_packed)
    codes: list[TargetCode] = []
    for index, container in enumerate(scan.containers):
        families = [(name, container.get_family_key(entry)) for entry in container.entries]
        stub_flags = [(container.offset, entry.position) in scan.empty_entries for entry in container.entries]
        codes += list_container_codes(container, index, families, stub_flags)
    if loose.target:
        remaining_size = size - sum(code.stored_size for code in codes)
        code = get_file_code(loose.target, loose.identity.suffix == "bc")
        codes.append(TargetCode(code, loose.family, None, remaining_size, remaining_size))
    file = InspectedFile(name, size, None, codes, is_unopened_archive=scan.is_nested_archive, unmovable_code=())
    if loose.identity.is_gpu_code:
        empty = SizeBreakdown()
        return file._replace(sizes=empty, zipped_sizes=empty, unmovable_code=[Staying(size, NOT_LINKED)])
    if not scan.containers:
        return file
    file = file._replace(is_library=bool(scan.containers[0].offset and not loose.family))
    try:
        host = exclude_stored_prefix(analyze_host(data, containers=scan.containers))
    except Unpackable as error:
        return file._replace(unmovable_code=_sum_by_reason(error.unmovable))
    can_share_store = source.python_package and isinstance(host.file, LinkedElf) and not host.is_program
    store_key = (source.python_package, host.file.machine) if can_share_store else name
    movable_code = MovableCode(source, host.containers, store_key, _sum_by_reason(host.load_time_containers))
    return file._replace(unmovable_code=_sum_by_reason(host.unmovable), movable_code=movable_code)


def _sum_by_reason(containers: ContainersByReason) -> list[Staying]:
    return [Staying(sum(item.size for item in group), reason) for reason, group in containers.items() if group]


def _exclude_tiny_libraries(files: Sequence[InspectedFile]) -> list[InspectedFile]:
    """Mark code that is smaller than the loader as unmovable, since `pack` would leave those files unchanged."""
    groups = defaultdict(list)
    for index, file in enumerate(files):
        if file.movable_code:
            groups[file.movable_code.store_key].append((index, file.movable_code))
    result = list(files)
    for group in groups.values():
        code_size = sum(files[index].stored_sizes.movable for index, _ in group)
        if code_size < _MAX_LOADER_SIZE and code_size < measure_loader(group[0][1].source):
            for index, movable_code in group:
                file = files[index]
                added = _sum_by_reason({WOULD_NOT_SHRINK: movable_code.containers})
                result[index] = file._replace(movable_code=None, unmovable_code=[*(file.unmovable_code or ()), *added])
    return result
