"""The `verify` command. The standalone runtime has a simpler one, for archives only."""

import argparse
from collections.abc import Sequence

from multidiff.runtime.cli.arguments import add_base_option, add_threads_option
from multidiff.runtime.cli.console import Console, print_error
from multidiff.runtime.cli.text import format_count
from multidiff.runtime.errors import escape_text
from multidiff.runtime.parallel import resolve_thread_count
from multidiff.verification.results import Verification, VerificationError, VerifySettings
from multidiff.verification.verifier import verify_inputs

PURPOSE = "check archives, and packed libraries, wheels and directories"
EXAMPLES = """
  multidiff verify k.mdiff
  multidiff verify dist/*.whl --against wheelhouse
  multidiff verify small/libfoo.so --against libfoo.so --on-gpu"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="an archive, a library, a directory, or a wheel, conda, tar or zip file",
    )
    parser.add_argument(
        "--against", metavar="ORIGINAL", help="compare with the original, or with a directory that has each original"
    )
    parser.add_argument("--arch", action="append", metavar="LIST", help="with --against: the GPUs that were kept")
    parser.add_argument("--on-gpu", action="store_true", help="also load every container with this machine's driver")
    add_base_option(parser)
    add_threads_option(parser)


def run(arguments: argparse.Namespace, console: Console) -> int:
    try:
        with console.track_progress() as progress:
            results: Sequence[Verification] = verify_inputs(
                arguments.inputs,
                arguments.against,
                arguments.base,
                VerifySettings(resolve_thread_count(arguments.threads), progress, arguments.arch, arguments.on_gpu),
            )
    except VerificationError as error:
        results = error.results
    for result in results:
        _print_result(result, arguments.against is not None, console)
    return int(any(result.failures for result in results))


def _print_result(result: Verification, has_original: bool, console: Console) -> None:
    for library in result.libraries:
        for note in library.notes:
            console.print_message(f"  {escape_text(library.name)}: {note}")
        if console.is_verbose:
            kernels = f", {format_count(library.kernel_count, 'kernel')}" if library.gpus else ""
            console.print_message(
                f"  {escape_text(library.name)}: {'packed' if library.is_packed else 'not packed'}{kernels}"
            )
    for failure in result.failures:
        print_error(f"multidiff: {failure}")
    if result.failures:
        return
    details = ["equal to the original"] * has_original
    if gpus := sorted({gpu for library in result.libraries for gpu in library.gpus}):
        kernel_count = sum(library.kernel_count for library in result.libraries)
        details.append(f"{format_count(kernel_count, 'kernel')} loaded on {', '.join(gpus)}")
    if result.libraries and not any(library.is_packed for library in result.libraries):
        details.append("not packed")
    console.print_message("; ".join([f"{escape_text(result.path)}: OK", *details]))
