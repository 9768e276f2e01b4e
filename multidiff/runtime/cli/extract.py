"""Implements the `extract` command."""

import argparse
import sys
from collections.abc import Sequence

from ..archive import Archive
from ..errors import OutputError, SelectionError, escape_text
from ..files.destination import Extracted
from ..files.names import path_to_name
from ..selection import Gaps
from .arguments import add_archive_argument, add_base_option, add_force_option, add_threads_option
from .console import Console, warn_about_emptied_libraries
from .text import format_count, format_size

PURPOSE = "rebuild files, for all targets or for some"
EXAMPLES = """
  multidiff extract lib.mdiff -C full                everything
  multidiff extract lib.mdiff --arch gfx90a -C thin  a loadable library with only that code
  multidiff extract lib.mdiff --arch '8.6;9.0+PTX' --members -C code
  multidiff extract k.mdiff --arch native -o k.so
  multidiff extract update.mdiff --base 1.0.mdiff"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_archive_argument(parser)
    parser.add_argument(
        "names", nargs="*", default=[], type=path_to_name, metavar="NAME", help="members or directories; default: all"
    )
    parser.add_argument(
        "--arch",
        action="append",
        metavar="LIST",
        help="keep the code for these devices: gfx90a, 8.6, haswell, native",
    )
    parser.add_argument("--members", action="store_true", help="write bare code objects, not their libraries")
    parser.add_argument("--repack", action="store_true", help="quicker: a library may be equivalent, not identical")
    parser.add_argument("--allow-missing", action="store_true", help="continue if a device has no code")
    destination_group = parser.add_mutually_exclusive_group()
    destination_group.add_argument(
        "-C", "--directory", metavar="DIR", default=".", help="write under DIR; default: the working directory"
    )
    destination_group.add_argument("-o", "--output", metavar="FILE", help="write the one selected file to FILE")
    destination_group.add_argument("-c", "--stdout", action="store_true", help="write the one selected file to stdout")
    add_base_option(parser)
    add_threads_option(parser)
    add_force_option(parser)


def run(arguments: argparse.Namespace, console: Console) -> None:
    to_stdout = arguments.stdout or arguments.output == "-"
    if to_stdout and sys.stdout.isatty() and not arguments.force:
        raise OutputError("stdout is a terminal; use -f to write binary data to it")
    if (to_stdout or arguments.output) and len(arguments.names) > 1:
        raise SelectionError(f"-o and -c take at most one NAME; got {len(arguments.names)}")
    with Archive(arguments.archive, base=arguments.base) as archive, console.track_progress() as progress:
        options = {
            name: getattr(arguments, name)
            for name in ("arch", "members", "repack", "allow_missing", "force", "threads")
        }
        options["on_gaps"] = lambda gaps: _report_gaps(gaps, console)
        if to_stdout or arguments.output is not None:
            output = sys.stdout.buffer if to_stdout else arguments.output
            file = archive.extract_file(output, *arguments.names, progress=progress, **options)
            written = [file] if file else []
        else:
            written = archive.extract(arguments.directory, names=arguments.names, progress=progress, **options)
    if console.is_verbose and len(written) > 1:
        console.print_message("\n".join(_format_summary([file]) for file in written))
    if written or not (to_stdout or arguments.output):
        console.print_message(_format_summary(written))


def _report_gaps(gaps: Gaps, console: Console) -> None:
    if console.is_verbose and gaps.families:
        console.print_message("\n".join(map(str, gaps.families)))
    if summary := gaps.summary():
        console.print_message(summary if console.is_verbose or len(gaps.families) < 2 else f"{summary} (-v lists them)")
    warn_about_emptied_libraries(gaps.emptied)


def _format_summary(written: Sequence[Extracted]) -> str:
    subject = escape_text(written[0].path) if len(written) == 1 else format_count(len(written), "file")
    size, allocated = sum(file.size for file in written), sum(file.allocated for file in written)
    return f"{subject}: {format_size(size)} apparent, {format_size(allocated)} allocated"
