"""Models how the HIP runtime selects a family's code for an AMD GPU."""

from collections.abc import Collection

from . import amd
from .names import Target
from .ranks import ANY_PROCESSOR, BINARY, GENERIC, UNCERTAIN, UNCERTAIN_RANK, Rank


def rank_hip_code(device: Target, offered: Collection[Target]) -> dict[Target, Rank]:
    """Rank the best code for every assignment of the features that `device` leaves unspecified."""
    selected: dict[Target, Rank] = {device: (BINARY, -len(device.features), 0)} if device in offered else {}
    for setting in amd.iter_feature_settings(device.features):
        ranks = {code: rank for code in offered if code.features <= set(setting) and (rank := _rank_code(code, device))}
        best_tier = min((rank[0] for rank in ranks.values()), default=UNCERTAIN)
        best = [code for code in ranks if ranks[code][0] == best_tier]
        selected |= {code: ranks[code] for code in best if not any(code.features < other.features for other in best)}
        selected |= {
            code: rank
            for code, rank in ranks.items()
            if rank == UNCERTAIN_RANK and _is_possibly_selected(code, best_tier)
        }
        # A runtime that does not know which generic target covers the GPU falls back to SPIR-V.
        selected |= {code: rank for code, rank in ranks.items() if code.processor == amd.SPIRV and best_tier != BINARY}
    return selected


def _rank_code(code: Target, device: Target) -> Rank | None:
    if code.processor == device.processor:
        return (BINARY, -len(code.features), 0)
    if code.processor == amd.GENERIC_TARGET_BY_PROCESSOR.get(device.processor):
        return (GENERIC, -len(code.features), 0)
    if code.processor in amd.ANY_PROCESSOR:
        return (ANY_PROCESSOR, 0, 0)
    return UNCERTAIN_RANK if _is_possibly_compatible(code.processor, device.processor) else None


def _is_possibly_compatible(code: str, device: str) -> bool:
    """Return whether `code` may run on `device` as a revision of it, or because one of them is not in `amd`."""
    if code.removesuffix("-strict") == device.removesuffix("-strict"):
        return True
    if code.startswith(amd.UNNAMED_PREFIX):
        return not amd.is_known_processor(device)
    is_new = not (amd.is_known_processor(code) and amd.is_known_processor(device))
    return is_new and code.endswith("-generic") and amd.get_generation(code) == amd.get_generation(device)


def _is_possibly_selected(uncertain_code: Target, best_tier: int) -> bool:
    return best_tier != BINARY or not uncertain_code.processor.endswith("-generic")
