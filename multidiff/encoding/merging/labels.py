"""Recovers input labels from format 1 archives, which recorded them only as targets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from multidiff.encoding.merging.staging import StagedFile
from multidiff.encoding.scan.families import FamilyCandidate
from multidiff.runtime.schema import NONE
from multidiff.runtime.targets.names import Platform, parse_target
from multidiff.runtime.targets.path_names import find_cpu_names, find_gpu_names


def may_have_unrecorded_label(file: StagedFile) -> bool:
    rows = file.reader.index.files
    return (
        not rows.examined[file.file_index]
        and not rows.guessed[file.file_index]
        and rows.target[file.file_index] != NONE
    )


def recover_labels(files: Sequence[StagedFile], unlabelled: Mapping[str, FamilyCandidate]) -> None:
    """Set each file's `label`. An input counts as labelled if only labels explain the family of one of its files."""
    families: dict[int, dict[StagedFile, str]] = defaultdict(dict)
    for file in filter(may_have_unrecorded_label, files):
        index = file.reader.index
        families[index.files.family[file.file_index]][file] = index.strings[index.files.target[file.file_index]]
    labelled_inputs: set[tuple[str, str]] = set()
    for targets in families.values():
        have_same_relative_name = len({file.relative_name for file in targets}) == 1
        if have_same_relative_name and any(
            _is_label(target, unlabelled[file.name]) for file, target in targets.items()
        ):
            labelled_inputs.update((_get_input_name(file), target) for file, target in targets.items())
    for targets in families.values():
        for file, target in targets.items():
            file.label = target if (_get_input_name(file), target) in labelled_inputs else None


def _get_input_name(file: StagedFile) -> str:
    return file.name.removesuffix(file.relative_name)


def _is_label(target: str, file: FamilyCandidate) -> bool:
    """Return False for a target that may come from the file's name. As a label it would recreate format 1's unsafe
    families.
    """
    may_be_from_name = parse_target(target).platform != Platform.LABEL and (
        find_cpu_names(file.name) or find_gpu_names(file.name)
    )
    return target != file.target and not may_be_from_name
