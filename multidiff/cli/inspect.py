"""Implements the `inspect` command."""

import argparse
import dataclasses
import json

import multidiff
from multidiff.cli.inspection_text import format_inspection
from multidiff.runtime.cli.arguments import add_json_option, add_threads_option
from multidiff.runtime.cli.console import Console, print_error
from multidiff.runtime.errors import format_names
from multidiff.runtime.units import parse_size

PURPOSE = "show where the bytes of files, wheels and archives go, and check limits"
EXAMPLES = """
  multidiff inspect dist/*.whl /opt/rocm/lib --json
  multidiff inspect dist/*.whl --estimate
  multidiff inspect dist/*.whl --max-size 100MB --require '8.0;90-real;gfx942'"""

_EXIT_GATE_FAILED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a library, a directory, an archive, or a wheel, conda, tar or zip file",
    )
    parser.add_argument("--estimate", action="store_true", help="predict the size and CPU time of pack from a sample")
    parser.add_argument(
        "--max-size", type=_parse_size_argument, metavar="SIZE", help="fail if the zipped size exceeds this: 100MB"
    )
    parser.add_argument(
        "--require", action="append", metavar="LIST", help="fail unless these devices have code; 90-real excludes PTX"
    )
    add_threads_option(parser)
    add_json_option(parser)


def _parse_size_argument(text: str) -> int:
    size = parse_size(text)
    if size is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 100MB or 1.5GiB")
    return size


def run(arguments: argparse.Namespace, console: Console) -> int | None:
    options = {name: getattr(arguments, name) for name in ("max_size", "require", "estimate", "threads")}
    with console.track_progress() as progress:
        inspection = multidiff.inspect(arguments.paths, progress=progress, **options)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(inspection), indent=2), flush=True)
    else:
        print(format_inspection(inspection, console.is_verbose), flush=True)
    if inspection.closed_archives:
        console.print_message(
            f"not opened (extract them to inspect their code): {format_names(inspection.closed_archives, 5)}"
        )
    for gate in inspection.gates:
        if gate.met:
            console.print_message(gate.reason)
        else:
            print_error(f"multidiff: --{gate.kind}: {gate.reason}")
    return _EXIT_GATE_FAILED if inspection.failures else None
