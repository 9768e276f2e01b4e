"""Parses and orders target names, both as stored and as typed by users."""

import functools
import re
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from ..errors import format_names
from . import amd, cpu


class Platform(Enum):
    AMD = "AMD"
    NVIDIA = "NVIDIA"
    R600 = "R600"
    CPU = "CPU"
    LABEL = "label"


GPU_PLATFORMS = frozenset({Platform.AMD, Platform.NVIDIA, Platform.R600})
ANY_NVIDIA_GPU = ("nvptx", "nvptx64")


class Target(NamedTuple):
    """The architecture that code is compiled for, or the device that a request names."""

    platform: Platform
    processor: str
    """`gfx90a`, a CPU's canonical name, a label in lower case, or the form of NVIDIA code, such as `sm`."""
    features: frozenset[str] = frozenset()
    """AMD target features, such as `xnack-`, or the detected feature flags of the host CPU."""
    capability: int = 0
    """The NVIDIA compute capability: 86 for sm_86."""
    suffix: str = ""
    """The NVIDIA architecture suffix: `a`, `f` or empty."""


_MAX_LISTED_TARGETS = 200
_AMD_ID = rf"(?:.*-)?({amd.PROCESSOR_PATTERN})((?:[:_-](?:sramecc|xnack)[+-])*)"
_NVIDIA_ID = r"(?:.*-)?(sm|compute|lto)[_-]?(\d{2,3})([af]?)"


@functools.lru_cache(4096)
def parse_target(name: str) -> Target:
    """Parse `name`. A name that matches no known GPU or CPU is a label."""
    text = name.lower()
    if "gfx" in text and (match := re.fullmatch(_AMD_ID, text)):
        return Target(Platform.AMD, match[1], frozenset(re.findall(r"[a-z]+[+-]", match[2])))
    if match := re.fullmatch(_NVIDIA_ID, text):
        return Target(Platform.NVIDIA, match[1], capability=int(match[2]), suffix=match[3])
    if text in amd.PROCESSOR_OF_CODE_NAME or text in amd.ANY_PROCESSOR:
        return Target(Platform.AMD, amd.PROCESSOR_OF_CODE_NAME.get(text, text))
    if text in ANY_NVIDIA_GPU:
        return Target(Platform.NVIDIA, text)
    if text in amd.R600_PROCESSORS:
        return Target(Platform.R600, text)
    if processor := cpu.get_canonical_name(text):
        return Target(Platform.CPU, processor)
    return Target(Platform.LABEL, text)


def get_device(code: Target) -> Target:
    """Return the device that `code` targets: `sm_90` for `compute_90a`, and `gfx90a` for `gfx90a:xnack-`."""
    if code.capability:
        return Target(Platform.NVIDIA, "sm", capability=code.capability)
    return Target(code.platform, code.processor)


def parse_offload_target(entry_id: str) -> str | None:
    """Return the target in a bundle's `entry_id`, such as `hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-`."""
    if entry_id.startswith("host-"):
        return None
    if match := re.search(r"-((?:gfx|sm_|amdgcnspirv).*)", entry_id):
        return match[1]
    fields = entry_id.split("-", 5)
    return (fields[5] or None) if len(fields) == 6 else None


def get_natural_sort_key(name: str) -> list[tuple[int, str]]:
    """Return a sort key that orders sm_90 before sm_100, and gfx908 before gfx90a before gfx1030."""
    match = re.match(r"([a-z_]+)(\d{1,9})(.*)", name)
    if match and name.startswith("gfx"):
        return [(0, "gfx"), (amd.get_generation(name.partition(":")[0]), name)]
    return [(0, match[1]), (int(match[2]), match[3])] if match else [(0, name)]


def format_targets(names: Iterable[str]) -> str:
    """Format `names` for an error message. The limit exceeds the target count of any real library."""
    return format_names(sorted(set(names), key=get_natural_sort_key), _MAX_LISTED_TARGETS)
