"""Chooses the preferred GPU: the one whose code is rebuilt without decoding any other GPU's."""

from collections.abc import Iterable, Sequence

from multidiff.runtime.containers.model import Container
from multidiff.runtime.errors import SelectionError, escape_text
from multidiff.runtime.options import format_option
from multidiff.runtime.targets.compatibility import Code, rank_compatible_code
from multidiff.runtime.targets.names import Target, parse_target
from multidiff.runtime.targets.ranks import BINARY
from multidiff.runtime.targets.request import Arch, Requirement, parse_request

# Server GPUs come first: servers often start from a fresh image, while a workstation fills its cache once.
_DEFAULT_GPUS = (
    ("sm_90", "sm_80", "sm_100", "sm_86", "sm_120", "sm_75", "sm_70"),
    ("gfx942", "gfx90a", "gfx950", "gfx908", "gfx1100", "gfx1030", "gfx906"),
)


def parse_preference(prefer: Arch) -> tuple[Target, ...]:
    """Return the GPUs that `prefer` names, in any spelling that `arch` accepts."""
    if prefer is None:
        return ()
    terms = parse_request(prefer, ()).terms
    if invalid_names := [term.text for term in terms if not term.is_gpu and term.requirement == Requirement.ALWAYS]:
        raise SelectionError(f"{escape_text(invalid_names[0])} is not the name of a GPU, so it cannot be preferred")
    if not any(term.is_gpu for term in terms):
        raise SelectionError(f"{format_option('prefer')} found no GPU on this machine; name one")
    return tuple(term.device for term in terms if term.is_gpu)


def choose_gpus(requested: Sequence[Target], containers: Iterable[Container]) -> list[Target]:
    """Return the `requested` GPUs that any code runs on, or else each vendor's first default GPU with machine code."""
    offered = frozenset(code for container in containers for code in _list_codes(container) if code)
    if served := [gpu for gpu in requested if rank_compatible_code(gpu, offered)]:
        return served
    defaults = ([gpu for gpu in map(parse_target, names) if _has_machine_code(gpu, offered)] for names in _DEFAULT_GPUS)
    return [gpus[0] for gpus in defaults if gpus]


def select_entries(gpus: Sequence[Target], container: Container) -> list[int]:
    """Return the indices of the entries that `gpus` might load."""
    codes = _list_codes(container)
    selected = {code for gpu in gpus for code in rank_compatible_code(gpu, frozenset(filter(None, codes)))}
    return [index for index, code in enumerate(codes) if code in selected]


def _list_codes(container: Container) -> list[Code | None]:
    return [Code(entry.target, entry.suffix) if entry.target else None for entry in container.entries]


def _has_machine_code(gpu: Target, offered: frozenset[Code]) -> bool:
    return any(rank[0] == BINARY for rank in rank_compatible_code(gpu, offered).values())
