"""Finds the baseline among CPU builds when its name is not a CPU's, such as `basic/` beside `avx2/`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from multidiff.encoding.scan.families.candidate import FamilyCandidate
from multidiff.runtime.targets import cpu
from multidiff.runtime.targets.path_names import find_cpu_name_spans, find_cpu_names

PathPattern = tuple[str, str]
"""The prefix and the suffix of a path, around a run of words that varies."""

_WORD = re.compile(r"[^-_./]+")


def find_common_patterns(builds: Sequence[FamilyCandidate]) -> set[PathPattern]:
    """Return the patterns at which every path in `builds` names a CPU newer than its machine's baseline."""
    return set.intersection(*(set(_iter_cpu_patterns(build)) for build in builds))


def match_patterns(
    files: Sequence[FamilyCandidate], patterns: Collection[PathPattern]
) -> dict[PathPattern, list[FamilyCandidate]]:
    """Return, for each pattern, the files that match it with words that name no CPU, within one path component."""
    prefixes, matches = {prefix for prefix, _ in patterns}, defaultdict(list)
    for file in files if patterns else ():
        name, words = file.name, list(_WORD.finditer(file.name))
        for start in (word.start() for word in words if name[: word.start()] in prefixes):
            for end in (word.end() for word in words if word.start() >= start):
                pattern, infix = (name[:start], name[end:]), name[start:end]
                if pattern in patterns and "/" not in infix and not find_cpu_names(infix):
                    matches[pattern].append(file)
    return matches


def _iter_cpu_patterns(build: FamilyCandidate) -> Iterator[PathPattern]:
    machine = cpu.get_cpu(str(build.identity.machine)).machine
    for start, end in find_cpu_name_spans(build.name):
        target = cpu.resolve_for_machine(build.name[start:end], machine)
        if target and cpu.get_cpu(target).emitted > cpu.get_cpu(machine).emitted:
            yield build.name[:start], build.name[end:]
