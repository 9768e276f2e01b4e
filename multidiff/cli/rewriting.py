"""Defines the options and the report that `pack`, `thin` and `unpack` share."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from multidiff.cli.encode import refuse_stdout
from multidiff.runtime.cli.arguments import add_force_option, add_threads_option
from multidiff.runtime.cli.console import Console, warn_about_emptied_libraries
from multidiff.runtime.cli.text import format_count, format_size
from multidiff.runtime.errors import escape_text, format_names

if TYPE_CHECKING:
    from multidiff.packing.outcomes import Outcome, Packed
    from multidiff.packing.traversal.destinations import OutputOptions

_MAX_LISTED_LIBRARIES, _MAX_LISTED_ARCHIVES = 20, 5


def add_inputs_and_destination(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a library, a program, a directory, or a wheel, conda, tar or zip file",
    )
    destination_group = parser.add_mutually_exclusive_group(required=True)
    destination_group.add_argument("-o", "--output", metavar="PATH", help="the output path, for a single input")
    destination_group.add_argument(
        "-C", "--directory", metavar="DIR", help="write each input into DIR, under its own name"
    )
    destination_group.add_argument(
        "--in-place", action="store_true", help="replace the files that change, each atomically"
    )
    add_threads_option(parser)
    add_force_option(parser)


def add_rewrite_options(parser: argparse.ArgumentParser, needs_arch: bool) -> None:
    add_inputs_and_destination(parser)
    parser.add_argument(
        "--arch",
        action="append",
        required=needs_arch,
        metavar="LIST",
        help="drop the code that none of these GPUs might use: 9.0, '8.0;gfx942', native",
    )
    parser.add_argument("--allow-missing", action="store_true", help="continue if one of those GPUs has no code")
    parser.add_argument(
        "--drop-signatures", action="store_true", help="rewrite signed Windows files too, and remove their signatures"
    )


def get_destination(arguments: argparse.Namespace) -> "OutputOptions":
    from multidiff.packing.traversal.destinations import OutputOptions

    refuse_stdout(arguments.output)
    return OutputOptions(arguments.output, arguments.directory, arguments.in_place, arguments.force)


class OutcomeReporter:
    """Prints results. `past_participle` names the operation, and `compressed_reason` is why code stayed compressed."""

    def __init__(self, console: Console, past_participle: str, compressed_reason: str = "") -> None:
        self._console, self._past_participle, self._compressed_reason = console, past_participle, compressed_reason

    def print_results(self, results: Sequence["Packed"]) -> None:
        for result in results:
            if result.is_one_file:
                self._console.print_message(f"{escape_text(result.path)}: {self._format_outcome(result.libraries[0])}")
            else:
                self._print_package(result)
        warn_about_emptied_libraries(
            [outcome.name for result in results for outcome in result.libraries if outcome.is_emptied]
        )

    def _print_package(self, result: "Packed") -> None:
        print_message, libraries = (
            self._console.print_message,
            sorted(result.libraries, key=lambda outcome: -outcome.original_size),
        )
        shown = libraries if self._console.is_verbose else libraries[:_MAX_LISTED_LIBRARIES]
        for outcome in shown:
            print_message(f"  {escape_text(outcome.name)}: {self._format_outcome(outcome)}")
        if omitted := libraries[len(shown) :]:
            unchanged_count = sum(bool(outcome.reason) for outcome in omitted)
            note = f", {unchanged_count} of them not {self._past_participle}" if unchanged_count else ""
            print_message(f"  and {len(omitted)} smaller ones{note} (-v lists them)")
        for name in result.added:
            library_count = sum(bool(outcome.store and name.endswith(outcome.store)) for outcome in libraries)
            print_message(
                f"  {escape_text(name)}: added, with the device code of {format_count(library_count, 'file')}"
            )
        for name in result.removed:
            print_message(f"  {escape_text(name)}: removed, since no library needs it")
        for name in result.dropped_signatures:
            print_message(f"  {escape_text(name)}: dropped, since it signed the old contents")
        print_message(f"{escape_text(result.path)}: {self._format_total(result)}")

    def _format_total(self, result: "Packed") -> str:
        removed_count = sum(outcome.is_removed for outcome in result.libraries)
        rewritten_count = sum(not outcome.reason for outcome in result.libraries) - removed_count
        only_thinned = sum(bool(outcome.reason and outcome.dropped_size) for outcome in result.libraries)
        if rewritten_count or only_thinned or removed_count:
            thinned = f", {only_thinned} only thinned" if only_thinned else ""
            removed = f", {removed_count} removed" if removed_count else ""
            change = _format_size_change(result.original_size, result.size)
            line = f"{format_count(rewritten_count, 'file')} {self._past_participle}{thinned}{removed}, {change}"
        elif result.libraries or result.unopened:
            line = f"left as it is: nothing in it was {self._past_participle}"
        else:
            line = "left as it is: it has no CUDA or HIP code in a library"
        if result.unopened:
            line += f"; not opened: {format_names(result.unopened, _MAX_LISTED_ARCHIVES)}"
        if load_time_size := sum(code.size for outcome in result.libraries for code in outcome.load_time_code):
            line += f"; {format_size(load_time_size)} is rebuilt at load"
        if unmoved := sum(outcome.unmoved_size for outcome in result.libraries):
            line += f"; {format_size(unmoved)} of device code stays"
        if removable := [outcome.removable_size for outcome in result.libraries if outcome.removable_size]:
            line += (
                f"; --remove-files would save {format_size(sum(removable))} in {format_count(len(removable), 'file')}"
            )
        return line + self._format_compressed_note(sum(outcome.closed_size for outcome in result.libraries))

    def _format_outcome(self, outcome: "Outcome") -> str:
        if outcome.is_removed:
            return f"removed, since it is {format_size(outcome.original_size)} of code for another GPU"
        change = _format_size_change(outcome.original_size, outcome.size)
        if outcome.store:
            sizes = f"{format_size(outcome.original_size)} -> {format_size(outcome.size)}"
            parts = [f"{self._past_participle} into the store, {sizes}"]
        elif not outcome.reason:
            parts = [f"{self._past_participle}, {change}"]
        elif outcome.dropped_size:
            parts = [f"thinned, {change}", f"not {self._past_participle}: {outcome.reason}"]
        else:
            parts = [f"left as it is: {outcome.reason}"]
        if outcome.dropped_size and outcome.original_size - outcome.size < outcome.dropped_size // 2:
            parts.append(f"{format_size(outcome.dropped_size)} became zeros")
        if outcome.difference:
            parts.append(outcome.difference)
        for code in outcome.staying:
            cause = "" if code.reason == outcome.reason else f": {code.reason}"
            parts.append(f"{format_size(code.size)} of device code stays{cause}")
        parts += (f"{format_size(code.size)} is rebuilt at load: {code.reason}" for code in outcome.load_time_code)
        return "; ".join(parts) + self._format_compressed_note(outcome.closed_size)

    def _format_compressed_note(self, size: int) -> str:
        return (
            f"; {format_size(size)} is kept as the vendor compressed it, since {self._compressed_reason}"
            if size
            else ""
        )


def _format_size_change(before: int, after: int) -> str:
    ratio = f" ({before / (after or 1):.1f}x)" if before >= after else ""
    return f"{format_size(before)} -> {format_size(after)}{ratio}"
