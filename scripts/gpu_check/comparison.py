"""Compares the results of a workload's runs with those of the original packages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .processes import ProcessUsage
from .worker import ERROR_PREFIX

_HANG_FACTOR = 5
"""A run that times out counts as hung if it took this many times as long as the original."""


class WorkloadRun(NamedTuple):
    usage: ProcessUsage
    results: dict[str, str]
    """The digest or the error of each case."""
    rebuilt_size: int
    """The bytes of device code that the loader rebuilt."""


@dataclass
class Comparison:
    equal_count: int = 0
    nondeterministic_count: int = 0
    """The cases that are excluded because runs of the original disagree."""
    error_count: int = 0
    """The cases that raise the same exception as with the original."""
    untested_count: int = 0
    """The cases that a timeout kept from this run, or from a second run of the original."""
    mismatches: list[str] = field(default_factory=list)


def compare_runs(actual: WorkloadRun, originals: Sequence[WorkloadRun]) -> Comparison:
    comparison = Comparison()
    expected_statuses = {run.usage.status for run in originals} - {None}
    has_timed_out = actual.usage.status is None
    if not has_timed_out and actual.usage.status not in (expected_statuses or {0}):
        comparison.mismatches.append(f"exit status: expected {expected_statuses or {0}}, got {actual.usage.status}")
    original_seconds = [run.usage.wall_seconds for run in originals if run.usage.status is not None]
    if has_timed_out and original_seconds and actual.usage.wall_seconds > _HANG_FACTOR * min(original_seconds):
        comparison.mismatches.append(f"still running after {actual.usage.wall_seconds:.0f} s")
    for case in dict.fromkeys(case for run in originals for case in run.results):
        expected = [run.results[case] for run in originals if case in run.results]
        result = actual.results.get(case, "no result")
        # Nondeterminism excuses another value, but not an exception that the original never raises.
        is_new_error = result.startswith(ERROR_PREFIX) and not any(value.startswith(ERROR_PREFIX) for value in expected)
        if len(expected) < 2 or (has_timed_out and case not in actual.results):
            comparison.untested_count += 1
        elif len(set(expected)) > 1 and not is_new_error:
            comparison.nondeterministic_count += 1
        elif result != expected[0]:
            comparison.mismatches.append(f"{case}: expected {expected[0]}, got {result}")
        elif result.startswith(ERROR_PREFIX):
            comparison.error_count += 1
        else:
            comparison.equal_count += 1
    return comparison
