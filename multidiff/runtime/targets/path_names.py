"""Finds GPU and CPU names in paths. A file's role is its path with those names removed."""

import functools
import re

from . import amd, cpu

_START, _END = r"(?<![a-z0-9])", r"(?![a-z0-9])"
_FEATURES = r"(?:[:_.-]?(?:sramecc|xnack)(?:[_-]?(?:on|off|plus|minus|any)|[+-])?)*"
_WILDCARD = "\0"
HWCAPS_DIRECTORY = "glibc-hwcaps"


@functools.cache
def _compile_gpu_pattern() -> re.Pattern[str]:
    code_names = "|".join([*amd.PROCESSOR_OF_CODE_NAME, *sorted(amd.R600_PROCESSORS - {"r600"})])
    nvidia = r"(?:sm|compute)[_-]?\d{2,3}[af]?"
    return re.compile(rf"{amd.PROCESSOR_PATTERN}{_FEATURES}|{_START}(?:{nvidia}|{code_names}){_END}", re.IGNORECASE)


@functools.cache
def _compile_cpu_pattern() -> re.Pattern[str]:
    names = sorted(cpu.list_cpu_names(), key=lambda name: (-len(name), name))
    spellings = "|".join(re.escape(name).replace("_", "[-_]") for name in names)
    return re.compile(f"{_START}(?:{spellings}){_END}", re.IGNORECASE)


def find_gpu_names(path: str) -> list[str]:
    return _compile_gpu_pattern().findall(path)


def find_cpu_names(path: str) -> list[str]:
    return _compile_cpu_pattern().findall(path)


def find_cpu_name_spans(path: str) -> list[tuple[int, int]]:
    return [match.span() for match in _compile_cpu_pattern().finditer(path)]


def get_gpu_role(path: str) -> str:
    """Return `path` without GPU names. `.cubin` and `.ptx` are then removed too, since the target implies them."""
    masked_path = _compile_gpu_pattern().sub(_WILDCARD, path)
    return re.sub(r"\.(cubin|ptx)$", "", masked_path) if masked_path != path else path


def get_cpu_role(path: str) -> str:
    """Return the baseline build's path: `libk.so` for `libk_avx2.so` and for `glibc-hwcaps/x86-64-v3/libk.so`."""
    parts = (
        re.sub(r"^(?:\0[-_.]?)+|[-_.]?\0", "", part) for part in _compile_cpu_pattern().sub(_WILDCARD, path).split("/")
    )
    return "/".join(part for part in parts if part not in ("", HWCAPS_DIRECTORY))
