"""The `unpack` command."""

import argparse

from multidiff.cli.rewriting import OutcomeReporter, add_inputs_and_destination, get_destination
from multidiff.runtime.cli.console import Console
from multidiff.runtime.parallel import resolve_thread_count

PURPOSE = "restore the original libraries of packed files, wheels and directories, or the wheels of an sdist"
EXAMPLES = """
  multidiff unpack small/libfoo.so -o libfoo.so
  multidiff unpack dist/*.whl -C plain
  multidiff unpack upload/demo-1.0.tar.gz -C wheels
  multidiff unpack /opt/venv --in-place"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_inputs_and_destination(parser)


def run(arguments: argparse.Namespace, console: Console) -> None:
    from multidiff.packing.settings import Settings
    from multidiff.packing.unpacker import unpack_all

    destination = get_destination(arguments)
    with console.track_progress() as progress:
        results = unpack_all(
            arguments.inputs, destination, Settings("fast", resolve_thread_count(arguments.threads), progress)
        )
    OutcomeReporter(console, "unpacked").print_results(results)
