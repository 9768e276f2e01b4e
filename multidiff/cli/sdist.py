"""Implements the `sdist` command."""

import argparse
from collections.abc import Iterator

import multidiff
from multidiff.cli.encode import add_effort_options
from multidiff.cli.feedback import show_log
from multidiff.runtime.cli.arguments import add_force_option, add_threads_option
from multidiff.runtime.cli.console import Console
from multidiff.runtime.cli.text import format_count, format_size
from multidiff.runtime.errors import escape_text
from multidiff.runtime.limits import MIB

PURPOSE = "turn the wheels of a release into one small sdist, which rebuilds a wheel when it is installed"
EXAMPLES = """
  multidiff sdist wheelhouse/*.whl -C upload
  multidiff sdist packed/*.whl -C upload             after `multidiff pack wheelhouse/*.whl -C packed`"""

_PYPI_SIZE_LIMIT = 100 * MIB
_MIN_REPORTED_CPU_SECONDS = 5
_MACHINE_NAMES = {"x86_64": "Linux x86-64", "aarch64": "Linux AArch64", "win_amd64": "Windows x86-64"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheels", nargs="+", metavar="WHEEL", help="a wheel of the release, or a directory of them")
    parser.add_argument("-C", "--directory", required=True, metavar="DIR", help="write NAME-VERSION.tar.gz into DIR")
    add_effort_options(parser)
    add_threads_option(parser)
    add_force_option(parser)


def run(arguments: argparse.Namespace, console: Console) -> None:
    show_log(console)
    with console.track_progress() as progress:
        summary = multidiff.sdist(
            arguments.wheels,
            arguments.directory,
            effort=arguments.effort,
            threads=arguments.threads,
            force=arguments.force,
            progress=progress,
        )
    console.print_message(
        f"{escape_text(summary.path)}: {format_count(len(summary.wheels), 'wheel')}, "
        f"{format_size(summary.input_size)} -> {format_size(summary.size)} ({summary.input_size / summary.size:.1f}x)"
    )
    for note in _iter_notes(summary):
        console.print_message(f"  {note}")


def _format_cpu_time(seconds: float) -> str:
    return f"{seconds / 60:.1f} CPU minutes" if seconds >= 120 else f"{seconds:.1f} CPU seconds"


def _iter_notes(summary: "multidiff.SdistSummary") -> Iterator[str]:
    machines = ", ".join(_MACHINE_NAMES[machine] for machine in summary.machines)
    yield f"installs with CPython 3.10 or later on {machines}; other platforms and musl need a wheel"
    yield (
        f"expected install cost: {_format_cpu_time(summary.rebuild_cpu_seconds)}, divided among all cores, and "
        f"{format_size(summary.rebuilt_wheel.installed_size)} of temporary disk space "
        f"(measured here for {escape_text(summary.rebuilt_wheel.name)})"
    )
    if (seconds := max(wheel.recompression_cpu_seconds for wheel in summary.wheels)) >= _MIN_REPORTED_CPU_SECONDS:
        yield (
            f"pack the wheels first to save about {_format_cpu_time(seconds)} of each installation, "
            "which has to reproduce device code at zstd's level 19: multidiff pack --repack WHEEL... -C DIR"
        )
    for wheel in summary.wheels:
        if not wheel.is_installable:
            yield f"{escape_text(wheel.name)}: cannot be installed from the sdist, so upload this wheel too"
        if not wheel.is_exact:
            yield f"{escape_text(wheel.name)}: `unpack` gives the same files, but not the same zip file"
    if summary.dynamic_fields:
        yield f"marked as Dynamic, since the wheels differ: {escape_text(', '.join(summary.dynamic_fields))}"
    if summary.size > _PYPI_SIZE_LIMIT:
        yield "larger than PyPI's default limit of 100 MiB for a file"
    if summary.size >= summary.input_size:
        yield "no smaller than the wheels, so upload those instead"
