"""Resolves CPU names, and ranks the builds that a CPU can run. A name denotes the instructions that compilers emit."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from .cpu_table import TABLE
from .ranks import BINARY, UNCERTAIN_RANK, Rank

GENERIC = "generic"
"""The baseline instruction set of any machine type."""
_GENERIC_NAMES = (GENERIC, "baseline", "scalar", "noavx", "no_avx", "noavx2", "no_avx2", "nosimd", "no_simd")
_COMPATIBLE_32_BIT_MACHINES = {"x86_64": "x86", "aarch64": "arm", "ppc64": "ppc", "sparc64": "sparc"}
_WIDE_VECTORS = frozenset({"avx512f", "avx2", "avx"})
_BI_ENDIAN_CPUS = ("power8", "power9", "power10")


class Cpu(NamedTuple):
    machine: str
    emitted: frozenset[str]
    """The feature flags that a build for this CPU requires."""
    optional_flags: frozenset[str]


@functools.cache
def _parse_cpu_table() -> tuple[dict[str, str], dict[str, Cpu]]:
    """Return the canonical name by spelling, and the `Cpu` by canonical name."""
    spellings = dict.fromkeys(_GENERIC_NAMES, GENERIC)
    cpus = {GENERIC: Cpu(GENERIC, frozenset(), frozenset())}
    for row in filter(None, TABLE.splitlines()):
        names, bases, flags = (field.split() for field in row.split("|"))
        spellings |= dict.fromkeys(names, names[0])
        emitted = frozenset(flag for flag in flags if not flag.startswith("("))
        incidental = frozenset(flag.strip("()") for flag in flags if flag.startswith("("))
        cpus[names[0]] = Cpu(
            cpus[bases[0]].machine if bases else names[0],
            emitted.union(*(cpus[base].emitted for base in bases)),
            incidental.union(*(cpus[base].optional_flags for base in bases)),
        )
    return spellings, cpus


def list_cpu_names() -> Collection[str]:
    return _parse_cpu_table()[0].keys()


def get_canonical_name(name: str) -> str | None:
    """Return the canonical spelling of `name`, or None if it is not a known CPU."""
    return _parse_cpu_table()[0].get(name.lower().replace("-", "_"))


def get_cpu(name: str) -> Cpu:
    """Return the CPU for `name`, which is any spelling of a known CPU."""
    return _parse_cpu_table()[1][str(get_canonical_name(name))]


def resolve_for_machine(cpu_name: str, machine: str) -> str | None:
    """Return the target that `cpu_name` denotes in the path of a file for `machine`; None if they conflict."""
    if get_canonical_name(cpu_name) == GENERIC:
        return machine
    # glibc uses the same directory names for both byte orders.
    if machine == "ppc64le" and cpu_name.lower() in _BI_ENDIAN_CPUS:
        return f"{cpu_name}le"
    return cpu_name if get_cpu(cpu_name).machine == machine else None


def rank_builds(device: str, detected_flags: frozenset[str], offered: Collection[str]) -> dict[str, Rank]:
    """Rank the builds in `offered` that run on `device` and that no other supersedes. All names are canonical."""
    device_cpu = get_cpu(device)
    flags = device_cpu.emitted | device_cpu.optional_flags | detected_flags
    builds = {name: get_cpu(name) for name in offered}
    same_machine = [name for name, build in builds.items() if _has_same_machine(build, device_cpu)]
    ranks = {name: _rank_build(builds[name], flags) for name in same_machine if builds[name].emitted <= flags}
    # If each of two builds uses a feature that the other does not, a loader might select either.
    selected = {
        name: rank
        for name, rank in ranks.items()
        if not any(ranks[other] < rank and _is_superior_build(builds[other], builds[name]) for other in ranks)
    }
    if device in builds and not detected_flags:
        selected = {name: rank for name, rank in selected.items() if builds[name] != device_cpu} | {
            device: _rank_build(device_cpu, flags)
        }
    # A 32-bit program on the same system needs the 32-bit builds.
    return selected | {
        name: UNCERTAIN_RANK
        for name in builds
        if builds[name].machine == _COMPATIBLE_32_BIT_MACHINES.get(device_cpu.machine)
    }


def _has_same_machine(build: Cpu, device: Cpu) -> bool:
    return build.machine == device.machine or GENERIC in (build.machine, device.machine)


def _rank_build(build: Cpu, flags: frozenset[str]) -> Rank:
    width = len(build.emitted & _WIDE_VECTORS)
    missing_flag_count = len(build.optional_flags - flags)
    return (BINARY, -(width << 8 | len(build.emitted)), missing_flag_count or -len(build.optional_flags))


def _is_superior_build(better: Cpu, other: Cpu) -> bool:
    return better.emitted >= other.emitted or better.emitted & _WIDE_VECTORS > other.emitted & _WIDE_VECTORS
