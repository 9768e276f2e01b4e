"""Implements the `thin` command."""

import argparse

from multidiff.cli.rewriting import OutcomeReporter, add_rewrite_options, get_destination
from multidiff.runtime.cli.console import Console
from multidiff.runtime.parallel import resolve_thread_count

PURPOSE = "remove the code for other GPUs from libraries, packages, images and directories"
EXAMPLES = """
  multidiff thin /opt/venv --arch 9.0 --in-place
  multidiff thin wheelhouse/*.whl --arch '8.0;9.0' -C dist --remove-files
  multidiff thin image.tar --arch 9.0 -o small.tar
  multidiff thin librocsparse.so.0.1 --arch gfx90a -o small/librocsparse.so.0.1"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rewrite_options(parser, needs_arch=True)
    parser.add_argument(
        "--remove-files", action="store_true", help="also remove the cubins and code objects for other GPUs"
    )


def run(arguments: argparse.Namespace, console: Console) -> None:
    from multidiff.packing.settings import Settings
    from multidiff.packing.thinner import thin_all

    destination = get_destination(arguments)
    with console.track_progress() as progress:
        threads = resolve_thread_count(arguments.threads)
        settings = Settings("fast", threads, progress, drop_signatures=arguments.drop_signatures)
        results = thin_all(
            arguments.inputs, destination, settings, arguments.arch, arguments.allow_missing, arguments.remove_files
        )
    OutcomeReporter(console, "thinned").print_results(results)
