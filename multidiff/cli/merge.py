"""Implements the `merge` command."""

import argparse

import multidiff
from multidiff.cli.encode import add_effort_options, format_summary, refuse_stdout
from multidiff.cli.feedback import show_log
from multidiff.runtime.cli.arguments import add_force_option, add_threads_option
from multidiff.runtime.cli.console import Console

PURPOSE = "combine several archives, or an update and its bases, into one archive"
EXAMPLES = """
  multidiff merge gfx90a.mdiff gfx942.mdiff -o all.mdiff
  multidiff merge 1.0.mdiff update.mdiff -o 1.1.mdiff"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archives", nargs="+", metavar="ARCHIVE", help="in any order; an update with its bases")
    parser.add_argument("-o", "--output", metavar="ARCHIVE", required=True, help="the archive to write")
    add_effort_options(parser)
    add_threads_option(parser)
    add_force_option(parser)


def run(arguments: argparse.Namespace, console: Console) -> None:
    refuse_stdout(arguments.output)
    show_log(console)
    options = {name: getattr(arguments, name) for name in ("effort", "threads", "force")}
    with console.track_progress() as progress:
        summary = multidiff.merge(arguments.archives, arguments.output, progress=progress, **options)
    console.print_message(format_summary(summary, False, arguments.effort == "fast"))
