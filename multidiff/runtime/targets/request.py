"""Parses the value of `--arch` or `arch=` into a request."""

import re
from collections.abc import Collection, Iterable
from enum import Enum
from typing import NamedTuple, TypeAlias

from ..errors import SelectionError
from ..lazy import import_lock
from . import amd
from .cuda_loader import LTO, PTX
from .names import GPU_PLATFORMS, Platform, Target, parse_target

Arch: TypeAlias = str | Iterable[str] | None

# The major version stays below 20, or `942`, meant for AMD's gfx942, would be a future GPU that only PTX serves.
_CAPABILITY = r"(?:sm[_-]?)?(1?\d)\.?(\d)([af]?)(\+ptx|-real|-virtual)?"
_GENERATIONS = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+PTX",
}
"""The expansion of each generation's name in TORCH_CUDA_ARCH_LIST."""
_IGNORED_CHARACTERS = "[]()\\\ufeff"
"""Characters to strip: the brackets of a printed list, the backslash of an escaped `;`, and a byte order mark."""


class Requirement(Enum):
    """Whether a term that no selected code matches is an error."""

    ALWAYS = "always"
    IF_APPLICABLE = "if the selection has any code of its kind"
    NEVER = "no"


class RequestTerm(NamedTuple):
    text: str
    device: Target
    requirement: Requirement = Requirement.ALWAYS
    default_features: frozenset[str] = frozenset()
    """The likely values of the features that `device` leaves unspecified. They break ties for a single member."""
    needs_machine_code: bool = False
    """The term has CMake's suffix `-real`, so PTX does not satisfy `inspect --require`."""

    @property
    def is_gpu(self) -> bool:
        """False for a CPU, a label, and a form of code, such as PTX, that is requested in addition to a GPU."""
        return self.device.platform in GPU_PLATFORMS and self.device.processor not in (PTX, LTO)

    def applies_to(self, platform: Platform) -> bool:
        """Return whether the term filters code for `platform`. A GPU filters all GPU code, but no CPU code."""
        return platform == self.device.platform or {platform, self.device.platform} <= GPU_PLATFORMS


class Request(NamedTuple):
    terms: tuple[RequestTerm, ...]
    warnings: tuple[str, ...] = ()
    """Why `native` detected no GPU, or may have missed one."""
    undetected_platforms: frozenset[Platform] = frozenset()
    """The platforms whose driver is installed but failed to respond."""

    @property
    def platforms(self) -> frozenset[Platform]:
        """The platforms whose code is filtered. All other code is kept."""
        return (
            frozenset(platform for platform in Platform if any(term.applies_to(platform) for term in self.terms))
            - self.undetected_platforms
        )


def parse_request(arch: str | Iterable[str], archive_targets: Collection[str]) -> Request:
    """Parse `arch`. A name in `archive_targets` is matched literally, whatever syntax it resembles."""
    labels = {name.lower() for name in archive_targets}
    native = Request(())
    terms: list[RequestTerm] = []
    for text in [arch] if isinstance(arch, str) else arch:
        for token in [text] if text.lower() in labels else re.findall(r"""[^;,\s"']+""", text):
            if token.lower() in labels:
                terms.append(RequestTerm(token, parse_target(token)))
            elif (name := token.strip(_IGNORED_CHARACTERS)).lower() == "native":
                native = _detect_native_request()
                terms += native.terms
            elif name:
                terms += parse_device_name(name)
    if not terms:
        raise SelectionError(f"the list of targets is empty: {arch!r}")
    return native._replace(terms=tuple(dict.fromkeys(terms)))


def parse_device_name(token: str) -> list[RequestTerm]:
    if generation := _GENERATIONS.get(token.lower().removesuffix("+ptx")):
        return [term for capability in generation.split() for term in parse_device_name(capability)]
    match = re.fullmatch(_CAPABILITY, token.lower())
    if not match:
        return [RequestTerm(token, parse_target(amd.parse_subarchitecture(token.lower()) or token))]
    gpu, ptx = (parse_target(f"{form}_{match[1]}{match[2]}{match[3]}") for form in ("sm", "compute"))
    if match[4] == "+ptx":
        return [RequestTerm(token, gpu), RequestTerm(token, ptx, Requirement.NEVER)]
    return [RequestTerm(token, ptx if match[4] == "-virtual" else gpu, needs_machine_code=match[4] == "-real")]


def _detect_native_request() -> Request:
    with import_lock:
        from . import host_cpu, host_gpus

    processor = host_cpu.detect_cpu()
    terms = [
        RequestTerm(
            processor.name,
            parse_target(processor.machine)._replace(features=processor.flags),
            Requirement.IF_APPLICABLE,
        )
    ]
    probe_results = {Platform.NVIDIA: host_gpus.detect_nvidia_gpus(), Platform.AMD: host_gpus.detect_amd_gpus()}
    gpus = [gpu for answer in probe_results.values() for gpu in answer.gpus]
    terms += [RequestTerm(gpu.name, parse_target(gpu.target), Requirement.NEVER, gpu.default_features) for gpu in gpus]
    failures = {platform: answer.failure for platform, answer in probe_results.items() if answer.failure}
    warnings = tuple(failures.values()) or (() if gpus else ("no GPU was found",))
    return Request(tuple(terms), warnings, frozenset(failures))
