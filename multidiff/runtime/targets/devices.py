"""Applies the compatibility rule ahead of time to every known GPU, for the manifests of packed files."""

import functools
from collections.abc import Sequence

from . import amd, cuda_loader
from .compatibility import Code, is_recognized_code, rank_compatible_code
from .names import get_natural_sort_key
from .request import parse_device_name


@functools.cache
def list_known_devices() -> tuple[str, ...]:
    """Return every known GPU. AMD features are unspecified, so the selected code covers every setting."""
    return (
        *(f"sm_{capability}" for capability in cuda_loader.CAPABILITIES),
        *sorted(amd.PROCESSORS, key=get_natural_sort_key),
    )


def select_kept_entries(entries: Sequence[tuple[str | None, str]], device: str) -> list[int]:
    """Return the indices of the `entries` that `device` keeps. Each is the target and suffix of one family member."""
    codes = [None if target is None else Code(target, suffix) for target, suffix in entries]
    offered = frozenset(filter(None, codes))
    selected = {code for term in parse_device_name(device) for code in rank_compatible_code(term.device, offered)}
    return [index for index, code in enumerate(codes) if not code or code in selected or not is_recognized_code(code)]
