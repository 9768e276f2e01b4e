"""Implements `inspect`, which reports the sizes and targets in files, packages and archives without changing them."""

import os
from collections.abc import Iterable

from multidiff.encoding.scan.inputs import PathName, parse_input_path
from multidiff.inspection import gates
from multidiff.inspection.inputs import inspect_inputs
from multidiff.inspection.model import InspectionOptions
from multidiff.inspection.report import Inspection, build_inspection
from multidiff.runtime.parallel import Progress, resolve_thread_count
from multidiff.runtime.targets.request import Arch

__all__ = ["Inspection", "inspect"]


def inspect(
    paths: PathName | Iterable[PathName],
    *,
    max_size: int | str | None = None,
    require: Arch = None,
    estimate: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Inspection:
    """Report where the bytes of `paths`, which is one path or several, go.

    `max_size` limits the zipped size, and `require` names devices that must have code: see `Inspection.failures`.
    With `estimate`, a sample is packed to predict the size of the output of `pack`, and its CPU time.
    """
    size_limit = gates.parse_size_limit(max_size)
    inputs = list(map(parse_input_path, [paths] if isinstance(paths, str | os.PathLike) else paths))
    options = InspectionOptions(may_sample=size_limit is None, estimate=estimate, threads=resolve_thread_count(threads))
    packages = inspect_inputs(inputs, options, progress)
    results = [*gates.check_size(packages, size_limit), *gates.check_devices(packages, require)]
    return build_inspection(packages, results)
