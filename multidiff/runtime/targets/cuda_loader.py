"""Models how NVIDIA's driver and linker select a family's code for a GPU."""

from collections.abc import Collection, Iterable

from .names import ANY_NVIDIA_GPU, Target
from .ranks import ANY_PROCESSOR, BINARY, JIT_COMPILED, LINK_TIME, UNCERTAIN_RANK, Rank

CUBIN, PTX, LTO, BITCODE, UNKNOWN_KIND = "sm", "compute", "lto", "bitcode", "unknown"
"""The values of `Target.processor` for each form of NVIDIA code."""
_MINORS = {3: "0257", 5: "023", 6: "012", 7: "025", 8: "06789", 9: "0", 10: "0137", 11: "0", 12: "01"}
CAPABILITIES = tuple(10 * major + int(minor) for major, minors in _MINORS.items() for minor in minors)
TEGRA = frozenset({32, 53, 62, 72, 87, 88, 101, 110})
_THOR_CAPABILITIES = frozenset({101, 110})
"""Two compute capabilities of the same GPU, which CUDA 13 renumbered."""
_SPECIFICITY = {"": 0, "f": 1, "a": 2}
_TIERS = {CUBIN: BINARY, PTX: JIT_COMPILED, LTO: LINK_TIME, BITCODE: LINK_TIME}


def rank_cuda_code(device: Target, offered: Collection[Target]) -> dict[Target, Rank]:
    """Rank the usable code. `device.processor` is `CUBIN` for a GPU, or else the only form that is requested."""
    gpu = device.capability
    usable = {
        form: _select_newest_code((c for c in offered if c.processor == form and _is_compatible(c, gpu)), gpu)
        for form in _TIERS
    }
    if device.processor != CUBIN:
        selected = _rank_codes(usable.get(device.processor, []), gpu)
    else:
        ptx = [code for code in usable[PTX] if gpu in TEGRA or not _is_superseded(code, usable[CUBIN])]
        selected = _rank_codes([*usable[CUBIN], *ptx, *usable[LTO], *usable[BITCODE]], gpu)
        selected |= dict.fromkeys(_find_uncertain_code(gpu, offered, usable[CUBIN]), UNCERTAIN_RANK)
        unknown = [code for code in offered if code.processor == UNKNOWN_KIND and code.capability <= gpu]
        selected |= {code: (ANY_PROCESSOR, gpu - code.capability, 0) for code in unknown}
    return selected or {code: (ANY_PROCESSOR, 0, 0) for code in offered if code.processor in ANY_NVIDIA_GPU}


def _is_compatible(code: Target, gpu: int) -> bool:
    if code.capability == gpu:
        return True
    if code.capability > gpu or code.suffix == "a":
        return False
    if code.processor != CUBIN and not code.suffix:
        return True
    return code.capability // 10 == gpu // 10 and not {code.capability, gpu} & TEGRA


def _select_newest_code(codes: Iterable[Target], gpu: int) -> list[Target]:
    """Return the newest plain, `f` and `a` code, since the driver's priority of version and suffix is undocumented.

    PTX for a Tegra GPU may not be accepted on other GPUs, so it supersedes no other code.
    """
    nearest = {}
    for code in sorted(codes, key=lambda code: code.capability):
        nearest[code.suffix, code.capability in TEGRA and code.capability != gpu] = code
    return [
        code
        for (suffix, _), code in nearest.items()
        if code.capability >= nearest.get((suffix, False), code).capability
    ]


def _is_superseded(ptx: Target, cubins: Iterable[Target]) -> bool:
    """Return whether one of `cubins` is certain to be selected before `ptx`.

    It is not if `ptx` has a more specific suffix, or a newer version, which the linker prefers to an older cubin.
    """
    competing_cubins = (cubin for cubin in cubins if cubin.capability >= ptx.capability)
    return any(_SPECIFICITY[cubin.suffix] >= _SPECIFICITY[ptx.suffix] for cubin in competing_cubins)


def _find_uncertain_code(gpu: int, offered: Collection[Target], cubins: Collection[Target]) -> list[Target]:
    """Return the code that only some CUDA versions accept: a non-Tegra cubin on a Tegra GPU, and the reverse."""
    if gpu not in TEGRA:
        nearest = max((cubin.capability for cubin in cubins if not cubin.suffix), default=gpu - gpu % 10)
        newer_cubins = (code for code in offered if code.processor == CUBIN and nearest < code.capability < gpu)
        return _select_newest_code((code for code in newer_cubins if code.capability in TEGRA and not code.suffix), gpu)
    if cubins:
        return []
    incompatible = [code for code in offered if code.processor in _TIERS and not _is_compatible(code, gpu)]
    renumbered = [code for code in incompatible if {code.capability, gpu} == _THOR_CAPABILITIES]
    same_major = [code for code in incompatible if gpu - gpu % 10 <= code.capability < gpu and code.suffix != "a"]
    return renumbered + _select_newest_code(
        (c for c in same_major if c.processor == CUBIN and c.capability not in TEGRA), gpu
    )


def _rank_codes(codes: Iterable[Target], gpu: int) -> dict[Target, Rank]:
    return {code: (_TIERS[code.processor], gpu - code.capability, -_SPECIFICITY[code.suffix]) for code in codes}
