"""Decides whether a request is an error, and builds the error message."""

from collections.abc import Sequence

from ..errors import escape_text, format_names
from ..options import format_option
from ..targets.compatibility import Code, has_compatible_code
from ..targets.cuda_loader import TEGRA
from ..targets.names import GPU_PLATFORMS, Platform, format_targets, parse_target
from ..targets.request import RequestTerm, Requirement
from .archive_filter import ArchiveFilter


def explain_request_error(
    archive_filter: ArchiveFilter, targets: Sequence[str], by_name: bool, allow_missing: bool
) -> str | None:
    """Return the error message, or None. `targets` are the archive's; `by_name` means that names selected a subset."""
    terms, satisfied = archive_filter.request.terms, archive_filter.get_satisfied_terms()
    all_codes = frozenset(map(Code, targets))

    def is_beside_the_point(term: RequestTerm) -> bool:
        """Return whether `term` matches only members that were not named, and so is not a typo."""
        return by_name and not archive_filter.is_applicable(term) and has_compatible_code(term.device, all_codes)

    unsatisfied = [term for term in terms if term not in satisfied and not is_beside_the_point(term)]
    missing = [term for term in unsatisfied if _is_required(term, archive_filter)]
    if not satisfied and not missing and (archive_filter.offered or not by_name):
        missing = [term for term in unsatisfied if archive_filter.is_applicable(term)] or unsatisfied
    if allow_missing:
        missing = [term for term in missing if term.device.platform == Platform.LABEL and not satisfied]
    return _format_missing_targets(missing, archive_filter, targets, by_name) if missing else None


def format_allow_missing_hint() -> str:
    return f"use {format_option('allow_missing', True)} to continue without it"


def _is_required(term: RequestTerm, archive_filter: ArchiveFilter) -> bool:
    return term.requirement == Requirement.ALWAYS or (
        term.requirement == Requirement.IF_APPLICABLE and archive_filter.is_applicable(term)
    )


def _format_missing_targets(
    missing: Sequence[RequestTerm], archive_filter: ArchiveFilter, targets: Sequence[str], by_name: bool
) -> str:
    request = archive_filter.request
    available_targets = list({code.target for code in archive_filter.offered}) if by_name else targets
    if by_name and available_targets and len(available_targets) < len(targets):
        available_description = f"the named members have only {format_targets(available_targets)}"
    elif targets:
        available_description = f"the archive's targets are {format_targets(targets)}"
    else:
        available_description = "the archive has no targets"
    platforms = {parse_target(target).platform for target in available_targets}
    if request.warnings and platforms & GPU_PLATFORMS and not any(map(archive_filter.is_applicable, missing)):
        return "; ".join([*request.warnings, available_description, f"name the device with {format_option('arch')}"])
    reasons = [reason for term in missing if (reason := _explain_mismatch(term, archive_filter, available_targets))]
    warnings = request.warnings if platforms & GPU_PLATFORMS else ()
    hint = [format_allow_missing_hint()] if archive_filter.get_satisfied_terms() else []
    missing_names = format_names(list(dict.fromkeys(term.text for term in missing)))
    return "; ".join([f"no code for {missing_names}", *reasons, *warnings, available_description, *hint])


def _explain_mismatch(term: RequestTerm, archive_filter: ArchiveFilter, available_targets: Sequence[str]) -> str | None:
    """Explain why no code matches `term`, in the cases that the list of targets does not show."""
    if any(answer.term == term for answer in archive_filter.matches):
        return f"the code for {escape_text(term.text)} holds no functions, like nvcc's link stub"
    if has_compatible_code(term.device, frozenset(map(Code, available_targets))):
        return f"the file named for {escape_text(term.text)} holds or links to code for another device"
    if term.device.platform == Platform.LABEL:
        return f"{escape_text(term.text)} is not the name of a known GPU or CPU"
    if term.device.platform == Platform.CPU and not archive_filter.is_applicable(term):
        return "no selected file is one of several builds for CPUs"
    if term.device.capability in TEGRA and archive_filter.is_applicable(term):
        return "a Tegra GPU needs its own cubins or PTX"
    return None
