"""Checks the conditions of `--max-size` and `--require`."""

from collections.abc import Iterable, Iterator, Sequence

from multidiff.inspection.model import InspectedFile, InspectedPackage
from multidiff.inspection.report import Gate
from multidiff.runtime.cli.text import format_size
from multidiff.runtime.errors import InputError, escape_text, format_names
from multidiff.runtime.options import format_option
from multidiff.runtime.targets import ranks
from multidiff.runtime.targets.compatibility import Code, parse_code, rank_compatible_code
from multidiff.runtime.targets.cuda_loader import PTX
from multidiff.runtime.targets.names import Platform, format_targets
from multidiff.runtime.targets.request import Arch, RequestTerm, Requirement, parse_request
from multidiff.runtime.units import parse_size

_MAX_LISTED_NAMES = 5


def parse_size_limit(max_size: int | str | None) -> int | None:
    limit = parse_size(max_size) if isinstance(max_size, str) else max_size
    if limit is None and max_size is not None:
        raise InputError(
            f"{escape_text(format_option('max_size', str(max_size)))} is not a size, such as 100MB or 1.5GiB"
        )
    return limit


def check_size(packages: Sequence[InspectedPackage], limit: int | None) -> Iterator[Gate]:
    """Compare each of `packages` with `limit` separately, because package indexes limit each upload."""
    if limit is None:
        return
    for package in packages:
        reason = f"{escape_text(package.name)} is {format_size(package.zipped_size)} zipped, "
        if package.zipped_size > limit:
            reason += f"{format_size(package.zipped_size - limit)} over the limit of {format_size(limit)}"
            if len(package.files) > 1:
                largest = max(package.files, key=lambda file: file.zipped_size or file.size)
                reason += f"; its largest file is {escape_text(largest.name.removeprefix(f'{package.name}/'))}"
        else:
            reason += f"within the limit of {format_size(limit)}"
        yield Gate("max-size", package.name, package.zipped_size <= limit, reason)


def check_devices(packages: Sequence[InspectedPackage], require: Arch) -> Iterator[Gate]:
    if require is None:
        return
    files = [file for package in packages for file in package.files]
    targets = {code.target for code in _collect_codes(files)}
    unopened = [file.name for file in files if file.is_unopened_archive]
    for term in parse_request(require, targets).terms:
        # `native` also names the CPU, which applies only to a release with CPU builds.
        if term.requirement == Requirement.IF_APPLICABLE and not _has_platform(term, files):
            continue
        name = escape_text(term.text) + (" as PTX" if term.device.processor == PTX else "")
        if _find_best_tier(term, files) == ranks.UNCERTAIN:
            available = f"the targets are {format_targets(targets)}" if targets else "there are no targets"
            scope = f" outside {format_names(unopened, _MAX_LISTED_NAMES)} (not opened)" if unopened else ""
            yield Gate("require", term.text, False, f"no code for {name}{scope}; {available}")
        else:
            yield _check_libraries(term, name, packages)


def _check_libraries(term: RequestTerm, device_name: str, packages: Sequence[InspectedPackage]) -> Gate:
    """Check `term` against each package and library that has code for the same vendor's devices."""
    missing: list[str] = []
    ptx_only: list[str] = []
    intermediate_only: list[str] = []
    for name, tier in _list_tiers(term, packages):
        if tier == ranks.UNCERTAIN:
            missing.append(name)
        elif term.is_gpu and term.device.platform == Platform.NVIDIA and tier != ranks.BINARY:
            (ptx_only if tier == ranks.JIT_COMPILED else intermediate_only).append(name)
    if missing:
        return Gate(
            "require", term.text, False, f"no code for {device_name} in {format_names(missing, _MAX_LISTED_NAMES)}"
        )
    forms = {"PTX only": ptx_only, "intermediate code only": intermediate_only}
    note = "; ".join(f"{form} in {format_names(names, _MAX_LISTED_NAMES)}" for form, names in forms.items() if names)
    if note and term.needs_machine_code:
        return Gate("require", term.text, False, f"no machine code for {device_name}: {note}")
    return Gate("require", term.text, True, f"there is code for {device_name}{note and ': '}{note}")


def _list_tiers(term: RequestTerm, packages: Sequence[InspectedPackage]) -> Iterator[tuple[str, int]]:
    """Yield names with the tier of their best code for `term`: a package's, unless its libraries differ from it."""
    for package in (package for package in packages if _has_platform(term, package.files)):
        package_tier = _find_best_tier(term, package.files)
        libraries = [file for file in package.files if file.is_library and _has_platform(term, [file])]
        tiers = [(file.name, _find_best_tier(term, [file])) for file in libraries]
        if package_tier == ranks.UNCERTAIN or all(tier == package_tier for _, tier in tiers):
            yield package.name, package_tier
        else:
            yield from tiers


def _collect_codes(files: Iterable[InspectedFile]) -> frozenset[Code]:
    """Return the codes in `files`, except cubins without functions, such as nvcc's link stub."""
    return frozenset(entry.code for file in files for entry in file.codes if not entry.is_stub)


def _has_platform(term: RequestTerm, files: Sequence[InspectedFile]) -> bool:
    return any(parse_code(code).platform == term.device.platform for code in _collect_codes(files))


def _find_best_tier(term: RequestTerm, files: Sequence[InspectedFile]) -> int:
    """Return the tier of the best code in `files` for `term`, or `UNCERTAIN` if none is certain to run."""
    codes = _collect_codes(files)
    tier = min((rank[0] for rank in rank_compatible_code(term.device, codes).values()), default=ranks.UNCERTAIN)
    return ranks.BINARY if tier == ranks.UNCERTAIN and any(code.target == term.text for code in codes) else tier
