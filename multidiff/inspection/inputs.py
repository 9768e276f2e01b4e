"""Reads the inputs of `inspect` through the package interface, and groups their files into uploads."""

import posixpath
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from multidiff.encoding.scan import nested_archives
from multidiff.encoding.scan.inputs import InputFile, assign_archive_names, make_absolute, parse_inputs
from multidiff.inspection.archives import describe_archive
from multidiff.inspection.code_objects import describe_code_object, is_code_object, list_unrelated_names
from multidiff.inspection.estimation.packed_size import add_estimates, estimate_packing
from multidiff.inspection.files import describe_files
from multidiff.inspection.model import (
    Estimate,
    FileSource,
    InspectedFile,
    InspectedPackage,
    InspectionOptions,
    SizeBreakdown,
)
from multidiff.packages.compression import estimate_compressed_sizes, read_chunks
from multidiff.packages.directory import Directory
from multidiff.packages.formats import check_budget, detect_format, detect_nested_format, open_package
from multidiff.packages.interface import HEADER_SIZE, InvalidPackageError, Package, PackageFile
from multidiff.packages.sdist import Sdist
from multidiff.packages.staging import create_subdirectory
from multidiff.packages.wheel import Wheel
from multidiff.runtime.errors import InputError, convert_os_errors
from multidiff.runtime.files.names import name_to_path, path_to_name
from multidiff.runtime.files.publishing import create_staging_directory, get_temporary_directory
from multidiff.runtime.limits import MIB
from multidiff.runtime.parallel import Progress, ProgressMeter, map_in_order, split_into_stages
from multidiff.runtime.schema import FileType

_MAX_IN_MEMORY_SIZE = 16 * MIB
_MIN_PARALLEL_MEAN_SIZE = MIB // 4
_ESTIMATE_WEIGHT = 10
"""The duration of an estimate, relative to that of each other stage."""


class _DiskFile(NamedTuple):
    file: InputFile
    input_path: Path
    python_package: Hashable


def inspect_inputs(
    paths: Sequence[Path], options: InspectionOptions, progress: Progress | None
) -> list[InspectedPackage]:
    """Return a package for each wheel or archive in `paths`, and one for all the other files."""
    archives: list[_DiskFile] = []
    plain_files: list[_DiskFile] = []
    for disk_file in _list_disk_files(paths):
        (archives if _is_archive(disk_file.file) else plain_files).append(disk_file)
    weights = [sum(plain.file.size for plain in plain_files), *(archive.file.size for archive in archives)]
    plain_progress, *stages = split_into_stages(progress, *weights)
    packages = {
        archive.file: _inspect_archive(archive, options, stage) for archive, stage in zip(archives, stages, strict=True)
    }
    if not plain_files:
        return list(packages.values())
    # An archive in a directory that has other files too would be zipped together with them.
    nested = [packages.pop(file) for file in list(packages) if file.relative_name]
    return [*packages.values(), _inspect_plain_files(plain_files, nested, options, plain_progress)]


def _list_disk_files(paths: Sequence[Path]) -> list[_DiskFile]:
    """List `paths` and the files under them, named relative to their common parent directory."""
    paths = [path for _, path in parse_inputs(paths)]
    root_names = assign_archive_names(list(map(make_absolute, paths)))
    files: dict[str, _DiskFile] = {}
    for path in sorted(paths, key=lambda path: len(make_absolute(path).parts)):
        files |= {entry.file.name: entry for entry in _list_input(path, path_to_name(root_names[make_absolute(path)]))}
    return [files[name] for name in sorted(files)]


def _list_input(path: Path, name: str) -> Iterator[_DiskFile]:
    with open_package(path, package_format=Directory) as directory:
        # A directory with a format of its own, such as an OCI layout, is inspected like an archive.
        if directory.is_single_file or directory.is_archive:
            yield _DiskFile(InputFile(name, path, path.stat(), None, ""), path, None)
            return
        for member in (member for member in directory.files if member.type != FileType.DIRECTORY):
            member_path = path / name_to_path(member.relative_path)
            with convert_os_errors(InputError, member_path):
                status = member_path.stat(follow_symlinks=member.type != FileType.LINK)
            member_name = posixpath.normpath(f"{name}/{member.relative_path}")
            file = InputFile(member_name, member_path, status, None, member.relative_path, member.link_target)
            yield _DiskFile(file, path, _get_python_package(directory, member))


def _get_python_package(package: Package, member: PackageFile) -> Hashable:
    distribution = package.get_distribution(member)
    return (package.path, distribution) if distribution.is_python_package else None


def _is_archive(file: InputFile) -> bool:
    """An input that is named like a wheel must be one, or a failed build's empty file would pass every size gate."""
    if not file.relative_name and detect_format(file.path):
        return True
    return bool(file.size and nested_archives.detect_archive_kind(file.map()))


def _inspect_archive(archive: _DiskFile, options: InspectionOptions, progress: Progress | None) -> InspectedPackage:
    file = archive.file
    if package_format := detect_format(file.path):
        try:
            return _inspect_package(file, package_format, options, progress)
        except InvalidPackageError:
            # In a directory, a damaged archive other than a wheel may be test data.
            if not file.relative_name or package_format is Wheel:
                raise
    if nested_archives.detect_archive_kind(file.map()) == nested_archives.MULTIDIFF:
        files = describe_archive(file)
    else:
        empty = SizeBreakdown()
        files = [
            InspectedFile(file.name, file.size, file.size, is_unopened_archive=True, sizes=empty, zipped_sizes=empty)
        ]
    if progress:
        progress(1, 1)
    return InspectedPackage(
        file.name, file.size, files, [], Estimate(file.size, file.size) if options.estimate else None
    )


def _inspect_package(
    file: InputFile, package_format: type[Package], options: InspectionOptions, progress: Progress | None
) -> InspectedPackage:
    with (
        open_package(file.path, package_format=package_format) as package,
        create_staging_directory(get_temporary_directory(), get_temporary_directory()) as scratch_directory,
    ):
        estimate = Estimate(package.size, package.size) if options.estimate else None
        reading, estimating = split_into_stages(progress, 3, _ESTIMATE_WEIGHT * options.estimate)
        files = _describe_members(package, file.name, scratch_directory, options.threads, reading)
        is_packable = package.is_writable and not package.find_rewrite_obstacle()
        if estimate and is_packable:
            estimate = estimate_packing(files, package.size, options.threads, estimating)
    if progress:
        progress(1, 1)
    return InspectedPackage(
        file.name, package.size, files, [file.path] if is_packable else [], estimate, is_sdist=package_format is Sdist
    )


def _describe_members(
    package: Package,
    package_name: str,
    scratch_directory: Path,
    threads: int,
    progress: Progress | None,
    outer_ratio: float = 1,
) -> list[InspectedFile]:
    """Describe the files of `package`. Unrelated code objects, of which there may be thousands, stay in memory.

    `outer_ratio` is the fraction of its size that `package` takes in the enclosing package.
    """
    first_names: dict[Hashable, PackageFile] = {}
    for member in (member for member in package.files if member.type == FileType.REGULAR):
        first_names.setdefault(member if member.inode is None else member.inode, member)
    members = list(first_names.values())
    unrelated_names = list_unrelated_names([member.relative_path for member in members])
    total_size = sum(member.size for member in members)
    reading, describing = split_into_stages(progress, 1, 1)
    meter = ProgressMeter(reading, total_size)

    def read_member(index: int) -> list[InspectedFile] | FileSource:
        member, path = members[index], scratch_directory / str(index)
        name, stored_size = f"{package_name}/{member.relative_path}", round(member.stored_size * outer_ratio)
        with package.open_file(member) as stream:
            data = stream.read(min(member.size + 1, _MAX_IN_MEMORY_SIZE))
            meter.advance(len(data))
            if member.size < _MAX_IN_MEMORY_SIZE and member.relative_path in unrelated_names and is_code_object(data):
                description = describe_code_object(name, memoryview(data), stored_size)
                return [description._replace(is_compressed=member.compression.is_compressed)]
            with path.open("xb") as output:
                output.write(data)
                for chunk in read_chunks(stream):
                    meter.advance(output.write(chunk))
        if nested_format := detect_nested_format(package, member, data[:HEADER_SIZE]):
            try:
                with open_package(path, package.context, nested_format) as nested:
                    directory, ratio = create_subdirectory(scratch_directory), stored_size / member.size
                    return _describe_members(nested, name, directory, 1, None, ratio)
            except InvalidPackageError as error:
                check_budget(package, member, error)
        file = InputFile(name, path, path.stat(), None, member.relative_path)
        return FileSource(file, stored_size, member.compression, _get_python_package(package, member))

    # Small members are dominated by Python code, and threads would only contend for the GIL.
    is_parallel = total_size >= _MIN_PARALLEL_MEAN_SIZE * len(members)
    results = map_in_order(read_member, range(len(members)), threads if is_parallel else 1)
    sources = [result for result in results if isinstance(result, FileSource)]
    files = describe_files(sources, threads, ProgressMeter(describing, sum(source.file.size for source in sources)))
    return [*files, *(file for result in results if isinstance(result, list) for file in result)]


def _inspect_plain_files(
    disk_files: Sequence[_DiskFile],
    nested: Sequence[InspectedPackage],
    options: InspectionOptions,
    progress: Progress | None,
) -> InspectedPackage:
    """Describe the files outside any wheel or archive as one package, with the zipped size of a wheel of them."""
    input_files = [disk_file.file for disk_file in disk_files]
    total_size = sum(file.size for file in input_files)
    _, describing, estimating = split_into_stages(progress, 1, 1, _ESTIMATE_WEIGHT * options.estimate)
    zipped_sizes, is_sampled = estimate_compressed_sizes(input_files, Wheel.default_compression, options.may_sample)
    sources = [FileSource(file, zipped_sizes[file], python_package=owner) for file, _, owner in disk_files]
    files = describe_files(sources, options.threads, ProgressMeter(describing, total_size))
    paths = {file.name: file.path for file in input_files}
    files = [file._replace(path=paths[file.name]) for file in files]
    estimate = estimate_packing(files, total_size, options.threads, estimating) if options.estimate else None
    zipped_size = sum(zipped_sizes.values()) + Wheel.estimate_overhead([file.name for file in input_files])
    root_names = list(dict.fromkeys(file.name.removesuffix(f"/{file.relative_name}") for file in input_files))
    return InspectedPackage(
        name=root_names[0] + (f" with {len(root_names) - 1} more" if len(root_names) > 1 else ""),
        zipped_size=zipped_size + sum(package.zipped_size for package in nested),
        files=[*files, *(file for package in nested for file in package.files)],
        paths=list(dict.fromkeys(disk_file.input_path for disk_file in disk_files)),
        estimate=add_estimates([estimate, *(package.estimate for package in nested)]),
        is_zipped_size_sampled=is_sampled,
        nested_names=[package.name for package in nested],
    )
