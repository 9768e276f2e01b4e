"""Groups the builds of one library or program for different CPUs into families."""

import itertools
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from multidiff.encoding.scan.exports import MODULE_ENTRY
from multidiff.encoding.scan.families import baselines
from multidiff.encoding.scan.families.candidate import FamilyCandidate, are_distinct, group_files
from multidiff.runtime.targets import cpu
from multidiff.runtime.targets.compatibility import Code
from multidiff.runtime.targets.path_names import HWCAPS_DIRECTORY, find_cpu_names, get_cpu_role

# C++ libraries export internal symbols, a few of which differ between builds.
_MAX_MISSING_EXPORT_FRACTION = 0.02
_Role = tuple[str, frozenset[Code]]


def assign_cpu_families(files: Sequence[FamilyCandidate]) -> None:
    cpu_files = [file for file in files if cpu.get_canonical_name(str(file.identity.machine))]
    by_role = defaultdict(list)
    for file in cpu_files:
        by_role[get_cpu_role(file.name), file.entry_codes].append(file)
    candidates_by_role = _find_baseline_candidates(by_role)
    for role, siblings in by_role.items():
        candidates = [file for file in candidates_by_role.get(role, ()) if not file.target]
        if len(candidates) == 1 and _is_certain_baseline(candidates[0], siblings):
            siblings, candidates = [*siblings, *candidates], []
        if len(siblings) > 1:
            _assign_siblings(siblings, role)
        # Possible baselines are selected for every CPU, and count as covering the oldest one.
        for file in candidates if any(build.target for build in siblings) else ():
            file.target, file.family = _get_machine(file), ("alone", file.name)
    inputs = [file for file in cpu_files if file.is_explicit_input and not file.target]
    for interface, siblings in group_files(
        inputs if len(inputs) > 1 else [], lambda file: file.exports.primary_symbols
    ).items():
        assign_by_headers(siblings, ("cpu inputs", interface))


def assign_by_headers(siblings: Sequence[FamilyCandidate], family: Hashable) -> bool:
    """Make `siblings` a family if their headers name distinct targets. Return whether they do."""
    machines = [_get_machine(file) for file in siblings]
    processors = [_get_processor(file) for file in siblings]
    targets = machines if are_distinct(machines) else processors if are_distinct(processors) else None
    if not targets or not all(cpu.get_canonical_name(str(target)) for target in targets):
        return False
    for file, target in zip(siblings, targets, strict=True):
        file.target, file.family = target, family
    return True


def assign_links(links: Sequence[FamilyCandidate], files: Sequence[FamilyCandidate]) -> None:
    """If every build of a family has an equally named link, such as its soname, give each link its build's target."""
    family_sizes = Counter(file.family for file in files)
    links_to_builds = [
        link for link in links if (destination := link.destination) and destination.target and not destination.guessed
    ]
    for siblings in group_files(links_to_builds, lambda link: get_cpu_role(link.name)).values():
        builds = {link: link.destination for link in siblings if link.destination}
        families = {build.family for build in builds.values()}
        if len(families) == 1 and len(siblings) == len(set(builds.values())) == family_sizes[families.pop()]:
            for link, build in builds.items():
                link.target, link.family = build.target, build.family


def _find_baseline_candidates(by_role: Mapping[_Role, Sequence[FamilyCandidate]]) -> dict[_Role, list[FamilyCandidate]]:
    """For each set of builds that all name a CPU, return the similar files that have another word at that position."""
    patterns = {role: baselines.find_common_patterns(builds) for role, builds in by_role.items()}
    singletons = [files[0] for files in by_role.values() if len(files) == 1]
    matches = baselines.match_patterns(singletons, set().union(*patterns.values()))
    return {
        role: [
            file
            for pattern in role_patterns
            for file in matches.get(pattern, ())
            if _is_similar_build(file, by_role[role])
        ]
        for role, role_patterns in patterns.items()
    }


def _is_similar_build(file: FamilyCandidate, builds: Sequence[FamilyCandidate]) -> bool:
    compatible_builds = (
        candidate
        for candidate in builds
        if (_get_machine(candidate), candidate.entry_codes) == (_get_machine(file), file.entry_codes)
    )
    return any(
        _can_replace(build, file)
        and _can_replace(file, build)
        and (_is_certain_baseline(file, [build]) or build.input.size < 2 * file.input.size < 4 * build.input.size)
        for build in compatible_builds
    )


def _is_certain_baseline(file: FamilyCandidate, builds: Sequence[FamilyCandidate]) -> bool:
    """Return whether `file` is certainly a build. All programs, and all Python extensions, have equal exports, so for
    those the base names must match.
    """
    has_same_base_name = any(posixpath.basename(file.name) == posixpath.basename(build.name) for build in builds)
    return has_same_base_name or bool(file.exports.primary_symbols - {MODULE_ENTRY})


def _get_machine(file: FamilyCandidate) -> str:
    machine = str(file.identity.machine)
    return cpu.get_cpu(machine).machine if cpu.get_canonical_name(machine) else machine


def _get_processor(file: FamilyCandidate) -> str | None:
    """Return the `target-cpu` of a bitcode file, or None."""
    target = file.identity.target
    return cpu.resolve_for_machine(target, _get_machine(file)) if target and cpu.get_canonical_name(target) else None


def _find_distinguishing_words(siblings: Sequence[FamilyCandidate]) -> dict[FamilyCandidate, list[str]]:
    words = {file: Counter(find_cpu_names(file.name)) for file in siblings}
    common_words = words[siblings[0]].copy()
    for word_counts in words.values():
        common_words &= word_counts
    return {file: list(words[file] - common_words) for file in siblings}


def _count_required_features(target: str) -> int:
    return len(cpu.get_cpu(target).emitted)


def _assign_siblings(siblings: Sequence[FamilyCandidate], role: Hashable) -> None:
    """Assign targets to `siblings`, whose paths differ only in CPU names."""
    words = _find_distinguishing_words(siblings)
    machines = Counter(map(_get_machine, siblings))
    targets: dict[str, dict[FamilyCandidate, str]] = defaultdict(dict)
    for file in siblings:
        machine = _get_machine(file)
        matching_targets = [target for word in words[file] if (target := cpu.resolve_for_machine(word, machine))]
        # In the name of one of several x86 files, `m1` is not Apple's CPU, and `aarch64` is an emulated machine.
        if len(matching_targets) == len(words[file]) or machines[machine] == 1:
            targets[machine][file] = max(
                [*reversed(matching_targets), _get_processor(file) or machine], key=_count_required_features
            )
    for builds in targets.values():
        _assign_builds(builds, role, has_other_machines=len(targets) > 1)


def _assign_builds(targets: dict[FamilyCandidate, str], role: Hashable, has_other_machines: bool) -> None:
    """Assign families to the builds in `targets`, which are all for one machine."""
    distinguishing_words = _find_distinguishing_words(list(targets))
    generic_files = [file for file in targets if not distinguishing_words[file] and len(targets) > 1]
    # A symlink passed as an input was followed, so it is the build that it points to and not a baseline.
    for file, build in itertools.product(list(generic_files), targets):
        if (
            file in generic_files
            and distinguishing_words[build]
            and os.path.samestat(file.input.status, build.input.status)
        ):
            generic_files.remove(file)
            targets[file] = targets[build]
    dispatchers = [file for file in generic_files if _may_dispatch(file, distinguishing_words)]
    chains = _build_replacement_chains(
        sorted(
            (file for file in targets if file not in dispatchers),
            key=lambda variant_file: _count_required_features(targets[variant_file]),
        )
    )
    families = [chain for chain in chains if len({cpu.get_canonical_name(targets[file]) for file in chain}) > 1]
    if len(chains) == 1 and (dispatchers or has_other_machines):
        families = chains
    for family_index, family in enumerate(families):
        for file in family:
            file.target, file.family = targets[file], ("cpu", role, family_index)
    # A file outside any family is selected for every CPU of its machine, and counts as covering the oldest one.
    for file in targets:
        if not file.target and (has_other_machines or (families and file in generic_files)):
            file.target, file.family = _get_machine(file), ("alone", file.name)


def _is_hwcaps(file: FamilyCandidate) -> bool:
    return HWCAPS_DIRECTORY in file.name.split("/")


def _build_replacement_chains(sorted_builds: Sequence[FamilyCandidate]) -> list[list[FamilyCandidate]]:
    """Partition the builds into lists in which each build can replace all earlier ones."""
    chains: list[list[FamilyCandidate]] = []
    for file in sorted_builds:
        chain = next((chain for chain in chains if all(_can_replace(file, older_build) for older_build in chain)), None)
        if chain is None:
            chains.append(chain := [])
        chain.append(file)
    return chains


def _can_replace(newer_build: FamilyCandidate, older_build: FamilyCandidate) -> bool:
    if _is_hwcaps(newer_build) and posixpath.basename(newer_build.name) == posixpath.basename(older_build.name):
        return True  # The dynamic loader picks it regardless of its exports.
    provided, required = newer_build.exports.primary_symbols, older_build.exports.primary_symbols
    return bool(provided) == bool(required) and len(required - provided) <= _MAX_MISSING_EXPORT_FRACTION * len(required)


def _may_dispatch(generic_file: FamilyCandidate, words: Mapping[FamilyCandidate, Sequence[str]]) -> bool:
    """Return whether `generic_file`, which has no CPU in its name, might be a dispatcher that starts or loads the
    others.
    """
    variants = [(file, word) for file, file_words in words.items() for word in file_words if not _is_hwcaps(file)]
    if not variants:
        return False
    if not generic_file.exports.primary_symbols:
        return generic_file.identity.suffix != "bc"
    # All Python extensions have equal exports, so only a much smaller size identifies the dispatcher.
    if generic_file.exports.primary_symbols == {MODULE_ENTRY} and any(
        2 * generic_file.input.size < variant_file.input.size for variant_file, _ in variants
    ):
        return True
    name_patterns = set()
    for file, word in variants:
        stem, separator, _ = posixpath.basename(file.name).rpartition(word)
        name_patterns.add(
            rf"{re.escape(stem)}(?:{re.escape(word)}|[%{{\0])" if separator and stem else f"{re.escape(word)}/"
        )
    return bool(re.search("|".join(name_patterns).encode(errors="surrogateescape"), generic_file.input.map()))
