"""Formats the result of `inspect` as text."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, TypeVar

from multidiff.cli.tables import Row, format_fitted_table
from multidiff.runtime.cli.text import format_count, format_size
from multidiff.runtime.errors import escape_text, format_names

if TYPE_CHECKING:
    from multidiff.inspection.model import Estimate
    from multidiff.inspection.report import FileUsage, GapGroup, Inspection
    from multidiff.packing.outcomes import Staying

Element = TypeVar("Element")

_MAX_ROWS, _MAX_TARGETS_PER_CELL = 10, 4
_FILE_HEADING = ("FILE", "SIZE", "ZIPPED", "CODE+DATA", "SYMBOLS", "DEBUG", "DEVICE")
_STRIP_HEADING = ("FILE", "SYMBOLS ZIPPED", "DEBUG ZIPPED")
_DEVICE_HEADING = ("FILE", "DEVICE", "CAN MOVE", "ZIPPED", "BY TARGET")
_UNMOVABLE_HEADING = ("FILE", "CANNOT MOVE", "BECAUSE")
_LOAD_TIME_HEADING = ("FILE", "REBUILT AT LOAD", "BECAUSE")
_TARGET_HEADING = ("TARGET", "MEMBERS", "STORED", "UNPACKED", "SMALLEST", "MEDIAN", "LARGEST")
_GAP_HEADING = ("IN", "FAMILIES", "LACKS", "WITH NOTHING COMPATIBLE")


def format_inspection(inspection: "Inspection", is_verbose: bool) -> str:
    sections = [_format_totals(inspection), *_TableFormatter(inspection, is_verbose).format_tables()]
    return "\n\n".join(filter(None, [*sections, "\n".join(_format_conclusion(inspection))]))


def _format_totals(inspection: "Inspection") -> str:
    files = inspection.largest
    target_size = sum(usage.stored for usage in inspection.targets)
    zipped = f"{'about ' * inspection.zipped_is_estimate}{format_size(inspection.zipped)} zipped"
    unopened = f", and {format_count(len(inspection.closed_archives), 'archive')} not opened" * bool(
        inspection.closed_archives
    )
    total = f"{format_count(inspection.files, 'file')}, {format_size(inspection.size)}"
    lines = [f"{total}, of which {format_size(target_size)} has a target{unopened}; {zipped}"]
    if packed := [file for file in files if file.is_packed]:
        device_size = sum(file.device for file in packed)
        lines.append(
            f"already packed: {format_count(len(packed), 'file')}, with {format_size(device_size)} of device code"
        )
    if movable_size := sum(file.movable or 0 for file in files):
        zipped_size = sum(file.movable_zipped or 0 for file in files)
        lines.append(f"pack can move {format_size(movable_size)} of device code ({format_size(zipped_size)} zipped)")
    if load_time_size := sum(code.size for file in files for code in file.load_time_code):
        lines.append(f"after pack, {format_size(load_time_size)} would be rebuilt at load")
    if strippable_size := sum((file.symbols or 0) + (file.debug or 0) for file in files):
        zipped_size = sum(map(_get_zipped_strippable_size, files))
        lines.append(f"strip can remove {format_size(strippable_size)} ({format_size(zipped_size)} zipped)")
    code_objects = [file for file in files if file.device == file.size and len(file.targets) == 1 and file.staying]
    if len({target for file in code_objects for target in file.targets}) > 1:
        size = format_size(sum(file.size for file in code_objects))
        lines.append(f"{size} is standalone code objects; thin --remove-files removes those for other GPUs")
    return "\n".join(lines)


def _get_zipped_strippable_size(file: "FileUsage") -> int:
    return (file.symbols_zipped or 0) + (file.debug_zipped or 0)


def _format_conclusion(inspection: "Inspection") -> Iterator[str]:
    if inspection.estimate:
        yield _format_estimate(inspection.estimate)
    if not (recommendation := inspection.recommendation):
        yield f"No command would save 1% or more{' of the files that were opened' * bool(inspection.closed_archives)}."
        return
    saving = f"{'up to' if recommendation.is_upper_bound else 'about'} {format_size(recommendation.saving)}"
    notes = {
        "pack": " (--estimate predicts how much)" * recommendation.is_upper_bound,
        "strip": ", before the files are packaged",
        "encode": ", by shipping the code objects as an archive that the package reads",
    }
    yield f"This would save most, {saving}{notes[recommendation.action]}:"
    yield f"  {escape_text(recommendation.command)}"


def _format_estimate(estimate: "Estimate") -> str:
    if estimate.packed >= estimate.original:
        return f"Estimate: pack would not shrink the {format_size(estimate.original)} of input."
    duration, repack_duration = _format_cpu_time(estimate.cpu_seconds), _format_cpu_time(estimate.repack_cpu_seconds)
    repack_note = f" ({repack_duration} with --repack)" * (duration != repack_duration)
    original, packed = format_size(estimate.original), format_size(estimate.packed)
    return f"Estimate: pack turns {original} into {packed} in {duration}{repack_note}."


def _format_cpu_time(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} CPU s" if seconds < 100 else f"{seconds / 60:.1f} CPU min"


class _TableFormatter:
    def __init__(self, inspection: "Inspection", is_verbose: bool) -> None:
        self._inspection, self._is_verbose = inspection, is_verbose
        self._packages = set(inspection.packages)
        self._package_labels: dict[str, int] = {}
        """If there are several packages, rows refer to each by a numeric label."""
        self._has_one_package = len({self._find_package(file.name) for file in inspection.largest}) == 1

    def format_tables(self) -> list[str]:
        files = self._inspection.largest
        device_files = sorted((file for file in files if file.device), key=lambda file: -file.device)
        strippable = sorted(filter(_get_zipped_strippable_size, files), key=_get_zipped_strippable_size, reverse=True)
        unmovable = [(file, code) for file in device_files for code in file.staying]
        load_time = [(file, code) for file in device_files for code in file.load_time_code]
        tables = [
            self._format_first_rows(_FILE_HEADING, files, self._build_file_row),
            self._format_first_rows(_STRIP_HEADING, strippable, self._build_strip_row),
            self._format_first_rows(_DEVICE_HEADING, device_files, self._build_device_row),
            self._format_reasons(_UNMOVABLE_HEADING, unmovable),
            self._format_reasons(_LOAD_TIME_HEADING, load_time),
            self._format_table(_TARGET_HEADING, list(map(dataclasses.astuple, self._inspection.targets))),
            self._format_first_rows(_GAP_HEADING, self._inspection.gaps, self._build_gap_row),
        ]
        legend = [(f"[{label}]", name) for name, label in self._package_labels.items()]
        return [format_fitted_table(legend, True) if legend else "", *tables]

    def _find_package(self, name: str) -> str:
        """Return the package that contains the file `name`, or an empty string."""
        return next((str(parent) for parent in PurePosixPath(name).parents if str(parent) in self._packages), "")

    def _shorten_name(self, name: str) -> str:
        package = self._find_package(name)
        if not package:
            return name
        relative_name = name[len(package) + 1 :]
        if self._has_one_package:
            return relative_name
        return f"[{self._package_labels.setdefault(package, len(self._package_labels) + 1)}] {relative_name}"

    def _format_table(self, heading: Row, rows: Sequence[Row]) -> str:
        return format_fitted_table([heading, *rows], wrap_names=self._is_verbose) if rows else ""

    def _format_first_rows(self, heading: Row, elements: Sequence[Element], build_row: Callable[[Element], Row]) -> str:
        shown = elements if self._is_verbose else elements[:_MAX_ROWS]
        footer = f"\nand {len(elements) - len(shown)} more (-v)" * (len(shown) < len(elements))
        return self._format_table(heading, list(map(build_row, shown))) + footer

    def _format_reasons(self, heading: Row, pairs: Sequence[tuple["FileUsage", "Staying"]]) -> str:
        def build_row(pair: tuple["FileUsage", "Staying"]) -> Row:
            return self._shorten_name(pair[0].name), pair[1].size, pair[1].reason

        return self._format_first_rows(heading, sorted(pairs, key=lambda pair: -pair[1].size), build_row)

    def _format_list(self, names: Sequence[str], limit: int = _MAX_TARGETS_PER_CELL) -> str:
        return format_names(names, len(names) if self._is_verbose else limit) or "-"

    def _build_file_row(self, file: "FileUsage") -> Row:
        sizes = (file.size, file.zipped, file.code_and_data, file.symbols, file.debug, file.device)
        return self._shorten_name(file.name), *("-" if size is None else size for size in sizes)

    def _build_strip_row(self, file: "FileUsage") -> Row:
        return self._shorten_name(file.name), file.symbols_zipped or 0, file.debug_zipped or 0

    def _build_device_row(self, file: "FileUsage") -> Row:
        largest_first = sorted(file.targets.items(), key=lambda pair: -pair[1])
        targets = self._format_list([f"{target} {format_size(size)}" for target, size in largest_first], limit=3)
        movable = ("packed" if file.is_packed else "-") if file.movable is None else file.movable
        zipped = "-" if file.movable_zipped is None else file.movable_zipped
        return self._shorten_name(file.name), file.device, movable, zipped, targets

    def _build_gap_row(self, gap: "GapGroup") -> Row:
        shown_count = len(gap.files) if self._is_verbose else 1
        files = [*map(self._shorten_name, gap.files[:shown_count]), *gap.files[shown_count:]]
        location = gap.family.removesuffix(gap.files[0]) + files[0] if gap.count == 1 else self._format_list(files, 1)
        return location, gap.count, self._format_list(gap.lacks), self._format_list(gap.unusable)
