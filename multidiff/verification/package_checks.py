"""Verifies a library, archive or directory: pairs its files with the original's, and checks each."""

import hashlib
import stat
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from multidiff.packages.compression import read_chunks
from multidiff.packages.detection import may_hold_device_code
from multidiff.packages.directory import Directory
from multidiff.packages.formats import check_budget, detect_format, detect_nested_format, open_package
from multidiff.packages.interface import InvalidPackageError, OpenContext, Package, PackageFile
from multidiff.packages.sdist import Sdist
from multidiff.packages.wheel import Wheel
from multidiff.packing.batch import Library
from multidiff.packing.libraries.packed_library import PackedLibrary, index_stores, is_packed, rename_in_errors
from multidiff.packing.settings import Settings
from multidiff.packing.target_filter import TargetFilter
from multidiff.packing.thin_code_object import thin_code_object
from multidiff.packing.thin_file import thin_file
from multidiff.runtime import core
from multidiff.runtime.errors import Malformed, MultidiffError, escape_text, require
from multidiff.runtime.parallel import Progress, split_into_stages
from multidiff.runtime.schema import FileType
from multidiff.verification.drivers import DriverPool
from multidiff.verification.library_checks import CheckOptions, LibraryCheck
from multidiff.verification.results import Verification, VerifiedLibrary, VerifySettings


def verify_package(path: Path, original_path: Path | None, settings: VerifySettings) -> Verification | None:
    """Return None for a single file that can only be checked as an archive: a store, or a file that is not packed."""
    if not detect_format(path):
        has_reference = original_path or settings.on_gpu
        if not path.is_file() or index_stores([path]) or not (has_reference or is_packed(path)):
            return None
    with _create_scratch_directory() as scratch_directory, closing(DriverPool(Path(scratch_directory))) as drivers:
        verifier = _PackageVerifier(settings, drivers if settings.on_gpu else None, escape_text(path))
        original = _PackageSource(original_path, escape_text(original_path)) if original_path else None
        if original and detect_format(path) is Sdist and detect_format(original.path) in (Directory, Wheel):
            original = original._replace(package_format=Directory, has_only_wheels=True)
        verifier.check_package(_PackageSource(path, escape_text(path)), original, "", settings.progress)
    libraries, failures = verifier.libraries, verifier.failures
    if settings.on_gpu and not failures and not any(library.kernel_count for library in libraries):
        gpus = ", ".join(sorted({gpu for library in libraries for gpu in library.gpus}))
        cause = f"it has no kernel for {gpus}" if gpus else "; ".join(drivers.failures.values())
        failures.append(
            f"{escape_text(path)}: nothing was loaded on a GPU: {cause or 'it has no CUDA or HIP container'}"
        )
    return Verification(path, tuple(libraries), tuple(failures))


def _create_scratch_directory() -> AbstractContextManager[str]:
    # Windows cannot remove a file that is still mapped.
    return tempfile.TemporaryDirectory(prefix="multidiff-verify-", ignore_cleanup_errors=True)


class _PackageSource(NamedTuple):
    path: Path
    label: str
    """The name for messages, since `path` may be a temporary file."""
    context: OpenContext = OpenContext()
    package_format: type[Package] | None = None
    has_only_wheels: bool = False
    """The path is a wheel or a directory of wheels from which an sdist was made. Any other file is ignored."""


class _OpenPackage:
    """A package whose libraries are available as files. A single file has the key "", so its name does not matter."""

    def __init__(self, source: _PackageSource, cleanup: ExitStack, threads: int) -> None:
        self.label = source.label
        cleanup.enter_context(rename_in_errors(source.path, source.label))
        scratch_directory = Path(cleanup.enter_context(_create_scratch_directory()))
        self.package = cleanup.enter_context(open_package(source.path, source.context, source.package_format))
        self._nested_formats: dict[PackageFile, type[Package]] = {}
        self._paths = self.package.extract_files(scratch_directory, self._select_file, threads)
        self.library_paths = {file: path for file, path in self._paths.items() if file not in self._nested_formats}
        self.stores_by_key = index_stores(self.library_paths.values())
        store_paths = set(self.stores_by_key.values())
        self.files = {
            "" if self.package.is_single_file else file.relative_path: file
            for file in self.package.files
            if file.type != FileType.DIRECTORY and self.library_paths.get(file) not in store_paths
        }
        """All files and links, except stores."""
        if source.has_only_wheels:
            wheels = (file for file, package_format in self._nested_formats.items() if package_format is Wheel)
            self.files = {file.relative_path: file for file in wheels if "/" not in file.relative_path}

    def _select_file(self, file: PackageFile, header: bytes) -> bool:
        if package_format := detect_nested_format(self.package, file, header):
            self._nested_formats[file] = package_format
        return bool(package_format) or may_hold_device_code(header)

    def find_nested_package(self, file: PackageFile) -> _PackageSource | None:
        if file not in self._nested_formats:
            return None
        label = f"{self.label}/{escape_text(file.relative_path)}"
        return _PackageSource(self._paths[file], label, self.package.context, self._nested_formats[file])

    def compute_digest(self, file: PackageFile) -> bytes:
        digest = hashlib.sha256()
        with self.package.open_file(file) as stream:
            for chunk in read_chunks(stream):
                digest.update(chunk)
        return digest.digest()


class _PackageVerifier:
    def __init__(self, settings: VerifySettings, drivers: DriverPool | None, input_label: str) -> None:
        self._settings, self._drivers, self._input_label = settings, drivers, input_label
        self.libraries: list[VerifiedLibrary] = []
        self.failures: list[str] = []

    def check_package(
        self, source: _PackageSource, original_source: _PackageSource | None, prefix: str, progress: Progress | None
    ) -> None:
        """`prefix` is the package's own relative path with a slash, if it is in another package."""
        threads = self._settings.threads
        with ExitStack() as cleanup:
            actual = _OpenPackage(source, cleanup, threads)
            original = _OpenPackage(original_source, cleanup, threads) if original_source else None
            metadata_progress, *stages = split_into_stages(progress, 1, *(file.size for file in actual.files.values()))
            faults = actual.package.check_metadata(threads, metadata_progress)
            # A fault that the original has too is not a difference.
            known_faults = set(original.package.check_metadata(threads)) if original and faults else set()
            self.failures += [f"{source.label}: {escape_text(fault)}" for fault in faults if fault not in known_faults]
            expected_properties = original.package.get_properties() if original else {}
            properties = actual.package.get_properties() if expected_properties else {}
            for name in properties | expected_properties if properties else ():
                if properties.get(name) != expected_properties.get(name):
                    self.failures.append(f"{source.label}: its {escape_text(name)} differs from the original's")
            for (key, file), stage in zip(actual.files.items(), stages, strict=True):
                with self._record_failure(prefix + key):
                    self._check_file(actual, file, original, key, prefix, stage)
            removable_paths = self._find_removable_paths(original, actual) if original else set()
            for key, file in original.files.items() if original else ():
                with self._record_failure(prefix + key):
                    # Packing drops the signatures of a RECORD that it changes.
                    is_signature = file.is_metadata and key.endswith((".jws", ".p7s"))
                    require(key in actual.files or is_signature or key in removable_paths, "it is missing")

    def _find_removable_paths(self, original: _OpenPackage, actual: _OpenPackage) -> set[str]:
        """Return the files and links that are missing from `actual`, and that `thin` with `remove_files` removes."""
        if self._settings.arch is None or original.package.is_single_file:
            return set()
        target_filter, paths = TargetFilter(self._settings.arch, True), set()
        for file, path in original.library_paths.items():
            if file.relative_path in actual.files:
                continue
            library = Library(file.relative_path, path, path, file.size, is_removable=True)
            if (outcome := thin_code_object(library, target_filter, remove_files=True)) and outcome.is_removed:
                paths |= {file.relative_path, *original.package.get_aliases(file)}
        return paths

    def _format_label(self, relative_path: str) -> str:
        return f"{self._input_label}: {escape_text(relative_path)}" if relative_path else self._input_label

    @contextmanager
    def _record_failure(self, relative_path: str) -> Iterator[None]:
        try:
            yield
        except (Malformed, core.CoreError) as cause:
            self.failures.append(f"{self._format_label(relative_path)}: {cause}")
        except MultidiffError as error:
            self.failures.append(str(error))

    def _check_file(
        self,
        actual: _OpenPackage,
        file: PackageFile,
        original: _OpenPackage | None,
        key: str,
        prefix: str,
        progress: Progress | None,
    ) -> None:
        expected = original.files.get(key) if original else None
        if original:
            require(expected, "the original has no such file")
        if expected:
            _compare_attributes(expected, file, is_single_file=not key)
        if nested := actual.find_nested_package(file):
            original_nested = original.find_nested_package(expected) if original and expected else None
            require(original_nested or not original, "it is a package, and the original's file is not")
            try:
                self.check_package(nested, original_nested, f"{prefix}{key}/", progress)
            except InvalidPackageError as error:
                check_budget(actual.package, file, error)
                # A damaged archive may be test data. It passes if the original or a file list has the same one.
                if original and expected:
                    is_known = actual.compute_digest(file) == original.compute_digest(expected)
                else:
                    is_known = bool(actual.package.get_distribution(file).list_paths)
                if not is_known:
                    raise
        elif path := actual.library_paths.get(file):
            with _create_scratch_directory() as directory, rename_in_errors(path, self._format_label(prefix + key)):
                original_path = (
                    self._prepare_original(original, expected, Path(directory)) if original and expected else None
                )
                options = CheckOptions(self._settings.threads, Path(directory), self._drivers, progress)
                check = LibraryCheck(prefix + file.relative_path, path, original_path, options)
                self.libraries += filter(None, [check.run(actual.stores_by_key)])
        elif original and expected and file.type == FileType.REGULAR and not file.is_metadata:
            is_equal = file.size == expected.size and actual.compute_digest(file) == original.compute_digest(expected)
            require(is_equal, "its contents differ from the original's")

    def _prepare_original(self, original: _OpenPackage, file: PackageFile, scratch_directory: Path) -> Path:
        """Return the path of the original library, after unpacking it and thinning it if necessary."""
        path, threads = original.library_paths.get(file), self._settings.threads
        if not path:
            raise Malformed("it is a binary, and the original's file is not")
        if is_packed(path):
            with rename_in_errors(path, f"{original.label}: {escape_text(file.relative_path)}"):
                PackedLibrary(path, original.stores_by_key).write_unpacked(scratch_directory / "original", threads)
            path = scratch_directory / "original"
        if self._settings.arch is None:
            return path
        library = Library(file.relative_path, path, scratch_directory / "thin", file.size)
        thin_file(
            library, TargetFilter(self._settings.arch, True), Settings("fast", threads, None, drop_signatures=True)
        )
        return library.output if library.output.exists() else path


def _compare_attributes(expected: PackageFile, actual: PackageFile, is_single_file: bool) -> None:
    """Of the mode only the owner's execute bit counts, since the umask changes the others."""
    require(actual.type == expected.type, f"it is a {actual.type.name.lower()} file, and the original's is not")
    require(
        actual.link_target == expected.link_target,
        f"it links to {escape_text(actual.link_target or '')}, not to {escape_text(expected.link_target or '')}",
    )
    has_equal_mode = is_single_file or actual.link_target or not (actual.mode ^ expected.mode) & stat.S_IXUSR
    require(has_equal_mode, f"its mode is {actual.mode & 0o777:o}, and the original's is {expected.mode & 0o777:o}")
