"""The `verify` command."""

import argparse

from ..archive import Archive
from ..errors import escape_text
from .arguments import add_archive_argument, add_base_option, add_threads_option
from .console import Console

PURPOSE = "decode and check a whole archive, without writing files"
EXAMPLES = "\n  multidiff verify k.mdiff"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_archive_argument(parser)
    add_base_option(parser)
    add_threads_option(parser)


def run(arguments: argparse.Namespace, console: Console) -> None:
    with Archive(arguments.archive, base=arguments.base) as archive, console.track_progress() as progress:
        archive.verify(threads=arguments.threads, progress=progress)
    console.print_message(f"{escape_text(arguments.archive)}: OK")
