"""Implements the `pack` command."""

import argparse

from multidiff.cli.encode import add_effort_options
from multidiff.cli.feedback import show_log
from multidiff.cli.rewriting import OutcomeReporter, add_rewrite_options, get_destination
from multidiff.runtime.cli.console import Console
from multidiff.runtime.parallel import resolve_thread_count

PURPOSE = "make libraries and wheels small, so that they rebuild their own GPU code on load"
EXAMPLES = """
  multidiff pack librocsparse.so.0.1 -o small/librocsparse.so.0.1
  multidiff pack wheelhouse/*.whl -C dist
  multidiff pack /opt/rocm/lib --arch 'gfx90a;gfx942' --in-place"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rewrite_options(parser, needs_arch=False)
    add_effort_options(parser)
    parser.add_argument(
        "--prefer", action="append", metavar="GPU", help="the GPU to optimize load time for; default: 9.0 and gfx942"
    )
    parser.add_argument(
        "--repack",
        action="store_true",
        help="quicker on vendor-compressed code; `extract` then gives an equivalent library, not an identical one",
    )
    store_group = parser.add_mutually_exclusive_group()
    store_group.add_argument(
        "--self-contained", action="store_true", help="give each library its own loader and archive; add no shared file"
    )
    store_group.add_argument(
        "--shared-store", action="store_true", help="also use a shared store outside wheels and Python packages"
    )


def run(arguments: argparse.Namespace, console: Console) -> None:
    from multidiff.packing.libraries.preference import parse_preference
    from multidiff.packing.packer import pack_all
    from multidiff.packing.settings import Settings

    destination = get_destination(arguments)
    show_log(console)
    with console.track_progress() as progress:
        settings = Settings(
            arguments.effort,
            resolve_thread_count(arguments.threads),
            progress,
            self_contained=arguments.self_contained,
            shared_store=arguments.shared_store,
            repack=arguments.repack,
            prefer=parse_preference(arguments.prefer),
            drop_signatures=arguments.drop_signatures,
        )
        results = pack_all(arguments.inputs, destination, settings, arguments.arch, arguments.allow_missing)
    is_fast = arguments.effort == "fast"
    cause = (
        "--fast does not decompress zstd level 19" if is_fast else "the data to reproduce it exactly would be too large"
    )
    OutcomeReporter(console, "packed", cause).print_results(results)
