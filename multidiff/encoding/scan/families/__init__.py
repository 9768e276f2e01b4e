"""Assigns targets and families to files. Without evidence that files are interchangeable, each is its own family."""

from collections.abc import Sequence

from multidiff.encoding.scan.families import cpu_builds, gpu_code, guesses
from multidiff.encoding.scan.families.candidate import FamilyCandidate

__all__ = ["FamilyCandidate", "assign_targets"]


def assign_targets(files: Sequence[FamilyCandidate]) -> None:
    """Set `target`, `family` and `guessed` of each file."""
    for file in files:
        if file.input.label is not None:
            file.target, file.family = file.input.label, ("label", file.input.relative_name)
    unlabelled = [file for file in files if file.input.label is None]
    gpu_code.assign_code_object_families([file for file in unlabelled if file.identity.is_gpu_code])
    cpu_code = [file for file in unlabelled if file.identity.machine and not file.destination]
    cpu_builds.assign_cpu_families(cpu_code)
    gpu_code.assign_host_file_families([file for file in unlabelled if file.entry_codes and not file.target])
    guesses.guess_families([file for file in cpu_code if not file.target and not file.entry_codes])
    links = [file for file in unlabelled if file.identity.machine and file.destination]
    cpu_builds.assign_links(links, cpu_code)
    guesses.assign_links(links)
