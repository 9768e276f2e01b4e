"""Implements the `encode` command."""

import argparse

import multidiff
from multidiff.cli.feedback import show_log
from multidiff.runtime.cli.arguments import add_base_option, add_force_option, add_threads_option
from multidiff.runtime.cli.console import Console
from multidiff.runtime.cli.text import format_count, format_size
from multidiff.runtime.errors import OutputError, escape_text, format_names

PURPOSE = "store files and directories in a new archive"
EXAMPLES = """
  multidiff encode gfx90a/k.o gfx942/k.o -o k.mdiff
  multidiff encode kernels/                          writes kernels.mdiff
  multidiff encode fast=a.so small=b.so              custom target labels
  multidiff encode lib/ --base 1.0.mdiff -o up.mdiff an update
  multidiff encode libnvjpeg.so.13 --repack          quicker, but not byte for byte"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, a directory or LABEL=PATH")
    parser.add_argument("-o", "--output", metavar="ARCHIVE", help="default: the first input's stem + .mdiff")
    add_base_option(parser, "write an update: only the data that is not in this earlier archive")
    add_effort_options(parser)
    parser.add_argument(
        "--repack",
        action="store_true",
        help="quicker on vendor-compressed code, but its library comes back equivalent, not identical",
    )
    parser.add_argument(
        "--no-open-wheels", dest="open_wheels", action="store_false", help="store each wheel as an ordinary file"
    )
    add_threads_option(parser)
    add_force_option(parser)


def add_effort_options(parser: argparse.ArgumentParser) -> None:
    effort = parser.add_mutually_exclusive_group()
    for name, help_text in (("fast", "quicker, but larger"), ("best", "smaller, but slower to write and to read")):
        effort.add_argument(
            f"--{name}", dest="effort", action="store_const", const=name, default="default", help=help_text
        )


def refuse_stdout(output: str | None) -> None:
    if output == "-":
        raise OutputError("-o -: the output is verified on disk, so it cannot go to stdout; name a file")


def run(arguments: argparse.Namespace, console: Console) -> None:
    refuse_stdout(arguments.output)
    show_log(console)
    with console.track_progress() as progress:
        summary = multidiff.encode(
            arguments.inputs,
            arguments.output,
            base=arguments.base,
            effort=arguments.effort,
            repack=arguments.repack,
            threads=arguments.threads,
            force=arguments.force,
            progress=progress,
            open_wheels=arguments.open_wheels,
        )
    console.print_message(format_summary(summary, arguments.repack, arguments.effort == "fast"))


def format_summary(summary: "multidiff.Summary", repacked: bool, was_fast: bool = False) -> str:
    line = (
        f"{escape_text(summary.path)}: {format_count(summary.file_count, 'file')}, "
        f"{format_count(len(summary.targets), 'target')}, "
        f"{format_size(summary.input_size)} -> {format_size(summary.archive_size)} "
        f"({summary.input_size / summary.archive_size:.1f}x)"
    )
    if summary.vendor_compressed_size:
        fraction = summary.vendor_compressed_size / summary.input_size
        cause = (
            "--fast decompresses only code that is quick to recompress"
            if was_fast
            else "the data to reproduce it exactly would be too large"
        )
        hint = "--repack could not decompress it" if repacked else f"since {cause}; --repack may decompress it"
        size = format_size(summary.vendor_compressed_size)
        line += f"; {size} ({fraction:.0%}) is vendor-compressed and kept as is, {hint}"
    if summary.closed_archives:
        line += f"; not opened (extract them first for a smaller archive): {format_names(summary.closed_archives, 5)}"
        if not repacked and any(name.endswith(".whl") for name in summary.closed_archives):
            line += "; --repack opens a wheel even if it cannot be restored byte for byte"
    return line
