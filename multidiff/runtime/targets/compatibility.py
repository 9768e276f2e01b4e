"""Applies the compatibility rule: keep all of a family's code that a device might load, and drop only the rest."""

import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from . import cpu, cuda_loader, hip_loader
from .names import Platform, Target, parse_target
from .ranks import BINARY, UNCERTAIN, Rank

_FORM_OF_SUFFIX = {"cubin": cuda_loader.CUBIN, "o": cuda_loader.CUBIN, "bc": cuda_loader.BITCODE}


class Code(NamedTuple):
    """The properties of a member that selection depends on."""

    target: str
    suffix: str = "o"
    """The file extension of the code's format. Containers give every form of NVIDIA code an `sm_` target."""


def get_file_code(target: str, is_bitcode: bool) -> Code:
    """Return the `Code` of a file that is a single code object, outside any container."""
    return Code(target, "bc" if is_bitcode else "o")


@functools.lru_cache(4096)
def parse_code(code: Code) -> Target:
    target = parse_target(code.target)
    if target.platform == Platform.NVIDIA and target.processor == cuda_loader.CUBIN:
        return target._replace(processor=_FORM_OF_SUFFIX.get(code.suffix, cuda_loader.UNKNOWN_KIND))
    return target


def is_recognized_code(entry: Code) -> bool:
    """Return False if `entry` has an unknown format or target. Such an entry is always kept."""
    target = parse_code(entry)
    return target.platform != Platform.LABEL and target.processor != cuda_loader.UNKNOWN_KIND


@functools.lru_cache(4096)
def rank_compatible_code(device: Target, offered: frozenset[Code]) -> Mapping[Code, Rank]:
    """Return, with ranks, the subset of `offered` with which `device` behaves as it does with the whole family."""
    targets = {code: parse_code(code) for code in offered if parse_code(code).platform == device.platform}
    ranks = _rank_for_platform(device, set(targets.values()))
    return {code: ranks[target] for code, target in targets.items() if target in ranks}


def _rank_for_platform(device: Target, offered: Collection[Target]) -> Mapping[Target, Rank]:
    if device.platform == Platform.AMD:
        return hip_loader.rank_hip_code(device, offered)
    if device.platform == Platform.NVIDIA:
        return cuda_loader.rank_cuda_code(device, offered)
    if device.platform == Platform.CPU:
        ranks = cpu.rank_builds(device.processor, device.features, [code.processor for code in offered])
        return {code: ranks[code.processor] for code in offered if code.processor in ranks}
    return {device: (BINARY, 0, 0)} if device in offered else {}


def has_compatible_code(device: Target, offered: frozenset[Code]) -> bool:
    """Return whether some code in `offered` is certain to run on `device`."""
    return any(rank[0] != UNCERTAIN for rank in rank_compatible_code(device, offered).values())
