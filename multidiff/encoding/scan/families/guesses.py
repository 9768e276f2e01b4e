"""Guesses families of files that export the same functions and whose names differ in unrecognised words."""

import itertools
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from multidiff.encoding.scan.exports import MODULE_ENTRY
from multidiff.encoding.scan.families.candidate import FamilyCandidate, are_distinct, group_files
from multidiff.encoding.scan.families.cpu_builds import assign_by_headers

# A larger group with one interface is a set of kernels or plug-ins, not a set of builds of one library.
_MAX_SIBLINGS = 32
_SEPARATOR = r"([-_./])"


def guess_families(files: Sequence[FamilyCandidate]) -> None:
    for suffix, same_suffix_files in group_files(files, lambda file: PurePosixPath(file.name).suffix).items():
        libraries = (file for file in same_suffix_files if _is_distinctive(file.exports.functions))
        for functions, siblings in group_files(libraries, lambda file: file.exports.functions).items():
            family = ("interface", suffix, functions)
            if len(siblings) > _MAX_SIBLINGS or assign_by_headers(siblings, family):
                continue
            if are_distinct(words := _find_differing_parts([file.name for file in siblings])):
                for file, word in zip(siblings, words, strict=True):
                    file.target, file.family, file.guessed = word, family, True


def assign_links(links: Sequence[FamilyCandidate]) -> None:
    for link in links:
        destination = link.destination
        if destination and destination.guessed and destination.target in re.split(_SEPARATOR, link.name):
            link.target, link.family, link.guessed = destination.target, destination.family, True


def _is_distinctive(functions: frozenset[bytes]) -> bool:
    """Return False if `functions` has only what every program or Python extension exports, or includes `main`."""
    return b"main" not in functions and bool(functions - {MODULE_ENTRY, b"_init", b"_fini"})


def _measure_common_prefix(token_lists: Sequence[list[str]]) -> int:
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, zip(*token_lists, strict=False))))


def _find_differing_parts(names: Sequence[str]) -> list[str]:
    tokens = [re.split(_SEPARATOR, name) for name in names]
    prefix_length = _measure_common_prefix(tokens)
    suffix_length = _measure_common_prefix([words[prefix_length:][::-1] for words in tokens])
    parts = ["".join(words[prefix_length : len(words) - suffix_length]) for words in tokens]
    return parts if suffix_length and not any("/" in part for part in parts) else [""]
