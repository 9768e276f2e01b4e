"""Decides which code of one family a request keeps."""

import functools
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from ..targets import cpu
from ..targets.compatibility import Code, is_recognized_code, parse_code, rank_compatible_code
from ..targets.names import Platform
from ..targets.ranks import EXACT_NAME, UNCERTAIN, Rank
from ..targets.request import Request, RequestTerm


class FamilyConfidence(Enum):
    """The confidence that the members of a family are interchangeable."""

    ALTERNATIVES = "the runtime loads exactly one member"
    WEAK = "possibly not interchangeable, so all compatible code is kept"
    GUESSED = "the file names differ in a token of unknown meaning"


class FamilyDecision(NamedTuple):
    kept_codes: frozenset[Code]
    matches: Mapping[RequestTerm, Mapping[Code, Rank]]
    """The matching code for each term that the family satisfies."""
    lacks: tuple[RequestTerm, ...]
    """The terms that apply to the family but match none of its code."""


@functools.lru_cache(1024)
def decide_family(
    request: Request, offered: frozenset[Code], confidence: FamilyConfidence, are_entries: bool
) -> FamilyDecision:
    if confidence == FamilyConfidence.GUESSED and not any(
        _is_guessed_target_match(term, code) for term in request.terms for code in offered
    ):
        return FamilyDecision(offered, {}, ())
    ranks_by_term = {term: _rank_family_codes(term, offered, confidence) for term in request.terms}
    certain_ranks = {
        term: {code: rank for code, rank in ranks.items() if rank[0] != UNCERTAIN}
        for term, ranks in ranks_by_term.items()
    }
    matches = {term: ranks for term, ranks in certain_ranks.items() if ranks}
    # A labelled file is an alternative to the files that matched.
    filtered_platforms = request.platforms | ({Platform.LABEL} if matches else set())
    filtered = {code for code in offered if parse_code(code).platform in filtered_platforms}
    if confidence == FamilyConfidence.GUESSED:
        filtered = set(offered)
    elif are_entries and not any(term.device.platform == Platform.LABEL for term in matches):
        filtered = set(filter(is_recognized_code, filtered))
    kept_codes = (offered - filtered).union(*ranks_by_term.values())
    if are_entries and not matches:
        # A Mach-O universal file with no slices is invalid.
        kept_codes |= {code for code in offered if parse_code(code).platform == Platform.CPU}
    return FamilyDecision(
        kept_codes,
        matches,
        () if confidence == FamilyConfidence.GUESSED else _find_missing_terms(request, filtered, matches),
    )


def _is_guessed_target_match(term: RequestTerm, code: Code) -> bool:
    """Compare `term` with a guessed target. A machine type, as in `qemu-aarch64`, contradicts the header."""
    target = parse_code(code)
    is_machine = target.platform == Platform.CPU and cpu.get_cpu(target.processor).machine == target.processor
    return term.text.lower() == code.target.lower() and not is_machine


def _rank_family_codes(term: RequestTerm, offered: frozenset[Code], confidence: FamilyConfidence) -> dict[Code, Rank]:
    competing_sets = [frozenset({code}) for code in offered] if confidence == FamilyConfidence.WEAK else [offered]
    ranks = {code: rank for codes in competing_sets for code, rank in rank_compatible_code(term.device, codes).items()}
    exact_matches = [code for code in ranks if code.target.lower() == term.text.lower() and is_recognized_code(code)]
    return ranks | {code: (EXACT_NAME, ranks[code][0], 0) for code in exact_matches}


def _find_missing_terms(
    request: Request, filtered: set[Code], matches: Mapping[RequestTerm, object]
) -> tuple[RequestTerm, ...]:
    """Return the unmatched terms. Another vendor's GPU is included only if the family matches no term."""
    platforms = {parse_code(code).platform for code in filtered}
    unmatched = [term for term in request.terms if term not in matches]
    same_platform = tuple(term for term in unmatched if term.device.platform in platforms)
    if same_platform or matches:
        return same_platform
    return tuple(term for term in unmatched if any(term.applies_to(platform) for platform in platforms))
