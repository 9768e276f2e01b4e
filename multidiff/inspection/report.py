"""Builds the public result of `inspect`. Its field names are those of `inspect --json`."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from multidiff.inspection.estimation.packed_size import add_estimates
from multidiff.inspection.model import Estimate, InspectedFile, InspectedPackage, TargetCode
from multidiff.inspection.recommendation import Recommendation, recommend_command
from multidiff.packing.outcomes import Staying
from multidiff.runtime.targets.compatibility import Code, has_compatible_code, parse_code
from multidiff.runtime.targets.names import (
    GPU_PLATFORMS,
    Platform,
    Target,
    get_device,
    get_natural_sort_key,
    parse_target,
)


@dataclass(frozen=True)
class TargetUsage:
    target: str
    members: int
    stored: int
    """The bytes in the files. A compressed bundle's bytes are divided among its entries by size."""
    unpacked: int
    smallest: int
    median: int
    largest: int


@dataclass(frozen=True)
class FileUsage:
    """The sizes of one file. For a file in a multidiff archive, the optional fields are None."""

    name: str
    size: int
    zipped: int | None
    host: int
    """All bytes other than device code."""
    device: int
    targets: Mapping[str, int]
    """The device bytes by target."""
    code_and_data: int | None
    symbols: int | None
    debug: int | None
    """These three fields sum to `host`, and `strip` removes the last two."""
    movable: int | None
    """The device bytes that `pack` can move into its archive. Also None for a packed file."""
    staying: tuple[Staying, ...]
    """The containers that `pack` leaves in the file, by reason. As in `Outcome`, the sizes include their headers."""
    symbols_zipped: int | None
    debug_zipped: int | None
    movable_zipped: int | None
    """These three fields are parts of `zipped`, estimated from samples."""
    load_time_code: tuple[Staying, ...]
    """The movable containers that the loader would rebuild at load time instead of at first use, by reason."""
    is_packed: bool


@dataclass(frozen=True)
class GapGroup:
    """The families that lack the same targets, which other families have."""

    family: str
    """The first of those families."""
    lacks: tuple[str, ...]
    unusable: tuple[str, ...]
    """The targets in `lacks` for which the families have no compatible code either."""
    count: int
    files: tuple[str, ...]


@dataclass(frozen=True)
class Gate:
    kind: str
    """`max-size` or `require`."""
    subject: str
    """The name of the package or device that was checked."""
    met: bool
    reason: str


@dataclass(frozen=True)
class Inspection:
    files: int
    size: int
    zipped: int
    zipped_is_estimate: bool
    largest: tuple[FileUsage, ...]
    """Every file, in descending order of size."""
    targets: tuple[TargetUsage, ...]
    gaps: tuple[GapGroup, ...]
    closed_archives: tuple[str, ...]
    """The tarballs and system packages that were not opened, and whose code is not counted."""
    gates: tuple[Gate, ...]
    packages: tuple[str, ...] = ()
    """The wheels and archives, and the directory if it is the only one. Each is a prefix of its files' names."""
    estimate: Estimate | None = None
    """None unless an estimate was requested."""
    recommendation: Recommendation | None = None

    @property
    def failures(self) -> tuple[str, ...]:
        """The reason of each gate that is not met."""
        return tuple(gate.reason for gate in self.gates if not gate.met)


def build_inspection(packages: Sequence[InspectedPackage], gates: Sequence[Gate]) -> Inspection:
    files = [file for package in packages for file in package.files]
    by_target = defaultdict(list)
    for entry in (entry for file in files for entry in file.codes):
        by_target[entry.code.target].append(entry)
    store_sizes = sum((Counter(file.store_sizes) for file in files if file.store_sizes), Counter[str]())
    target_names = sorted(by_target, key=get_natural_sort_key)
    largest = sorted((file for file in files if file.size), key=lambda file: (-file.size, file.name))
    estimate = add_estimates(package.estimate for package in packages)
    return Inspection(
        files=len(largest),
        size=sum(file.size for file in files),
        zipped=sum(package.zipped_size for package in packages),
        zipped_is_estimate=any(package.is_zipped_size_sampled for package in packages),
        largest=tuple(map(_build_file_usage, largest)),
        targets=tuple(_build_target_usage(name, by_target[name], store_sizes[name]) for name in target_names),
        gaps=tuple(_find_gaps(files)),
        closed_archives=tuple(file.name for file in files if file.is_unopened_archive),
        gates=tuple(gates),
        packages=tuple(name for package in packages for name in package.name_prefixes),
        estimate=estimate,
        recommendation=recommend_command(packages, estimate),
    )


def _build_file_usage(file: InspectedFile) -> FileUsage:
    target_sizes = Counter(file.store_sizes or {})
    for entry in file.codes:
        platform = parse_code(entry.code).platform
        if platform in GPU_PLATFORMS or (entry.container_index is not None and platform != Platform.CPU):
            target_sizes[entry.code.target] += entry.stored_size
    device_size, sizes, zipped_sizes = target_sizes.total(), file.sizes, file.zipped_sizes
    movable_size = movable_zipped_size = None if file.unmovable_code is None else 0
    if file.movable_code and zipped_sizes:
        containers = file.movable_code.containers
        entries = (
            pair
            for container in containers
            for pair in zip(container.entries, container.entry_stored_sizes, strict=True)
        )
        movable_size = sum(size for entry, size in entries if entry.target)
        movable_zipped_size = min(zipped_sizes.movable, movable_size)
    return FileUsage(
        name=file.name,
        size=file.size,
        zipped=file.zipped_size,
        host=file.size - device_size,
        device=device_size,
        targets={target: target_sizes[target] for target in sorted(target_sizes, key=get_natural_sort_key)},
        code_and_data=file.size - device_size - sizes.symbols - sizes.debug if sizes else None,
        symbols=sizes.symbols if sizes else None,
        debug=sizes.debug if sizes else None,
        movable=movable_size,
        staying=tuple(sorted(file.unmovable_code or (), key=lambda code: -code.size)) if device_size else (),
        symbols_zipped=zipped_sizes.symbols if zipped_sizes else None,
        debug_zipped=zipped_sizes.debug if zipped_sizes else None,
        movable_zipped=movable_zipped_size,
        load_time_code=tuple(file.movable_code.load_time_code) if file.movable_code else (),
        is_packed=file.is_packed,
    )


def _build_target_usage(target: str, entries: Sequence[TargetCode], store_size: int) -> TargetUsage:
    sizes = [entry.decompressed_size for entry in entries]
    stored_size = store_size + sum(entry.stored_size for entry in entries)
    median = statistics.median_low(sizes)
    return TargetUsage(target, len(entries), stored_size, sum(sizes), min(sizes), median, max(sizes))


def _find_gaps(files: Sequence[InspectedFile]) -> Iterator[GapGroup]:
    """Group the families in `files` by the targets that they lack. A family is represented by its first member."""
    families: dict[Hashable, list[tuple[str, TargetCode]]] = defaultdict(list)
    for file in files:
        for entry in file.codes:
            families[entry.family].append((file.name, entry))
    by_codes: dict[frozenset[Code], list[tuple[str, TargetCode]]] = defaultdict(list)
    for members in families.values():
        if len(members) > 1 or members[0][1].container_index is not None:
            by_codes[frozenset(entry.code for _, entry in members)].append(members[0])
    all_targets = sorted({code.target for codes in by_codes for code in codes}, key=get_natural_sort_key)
    groups: dict[tuple[tuple[str, ...], tuple[str, ...]], list[tuple[str, TargetCode]]] = defaultdict(list)
    for codes, representatives in by_codes.items():
        groups[_find_missing_targets(codes, all_targets)] += representatives
    for (missing, unusable), representatives in sorted(groups.items(), key=lambda group: -len(group[1])):
        name, first = representatives[0]
        family = name if first.container_index is None else f"container {first.container_index} of {name}"
        if missing:
            file_names = tuple(dict.fromkeys(name for name, _ in representatives))
            yield GapGroup(family, missing, unusable, len(representatives), file_names)


def _find_missing_targets(
    codes: frozenset[Code], all_targets: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the same-platform targets that `codes` lacks, and those of them that no compatible code covers."""
    present = {parse_target(code.target) for code in codes}
    platforms = {target.platform for target in present} - {Platform.LABEL}
    missing = [
        name for name in all_targets if (target := parse_target(name)) not in present and target.platform in platforms
    ]
    return tuple(missing), tuple(name for name in missing if not has_compatible_code(_get_device(name), codes))


def _get_device(target_name: str) -> Target:
    """Return the device of `target_name`: a family without `compute_90` still supports that GPU with `sm_90`."""
    target = parse_target(target_name)
    return get_device(target) if target.platform == Platform.NVIDIA else target
