"""Parses the command line, and defines the options that several commands share."""

import argparse
import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NoReturn

from ..errors import escape_text
from ..version import __version__

_MAX_THREADS = 1024


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escape_text(message))


def add_archive_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE", help="an archive, or a packed library or program")


def add_threads_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-T", "--threads", type=_parse_thread_count, metavar="N", help="default: one per core, up to 16"
    )


def add_base_option(parser: argparse.ArgumentParser, help_text: str = "the archive that this is an update of") -> None:
    parser.add_argument("--base", action="append", metavar="ARCHIVE", help=f"{help_text}; repeat it for a chain")


def add_force_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="overwrite existing files")


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_verbosity(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="print only errors")
    parser.add_argument("-v", "--verbose", action="store_true", help="print details")


def _parse_thread_count(text: str) -> int:
    if not text.isdecimal() or int(text) > _MAX_THREADS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a thread count from 0 to {_MAX_THREADS}")
    return int(text)


def _build_help_options(purpose: str, examples: str) -> dict[str, Any]:
    epilog = f"examples:{examples}"
    return {"description": purpose, "epilog": epilog, "formatter_class": argparse.RawDescriptionHelpFormatter}


def parse_arguments(
    argv: list[str], program: str, purpose: str, examples: str, commands: Mapping[str, str]
) -> tuple[ModuleType, argparse.Namespace]:
    """Return the module of the command that `argv` name, and its parsed arguments."""
    index = next((index for index, word in enumerate(argv) if not word.startswith("-")), len(argv))
    leading_arguments, trailing_arguments = argv[:index], argv[index + 1 :]
    name = argv[index] if index < len(argv) else ""
    if name not in commands or set(leading_arguments) - {"-q", "--quiet", "-v", "--verbose"}:
        # This prints help, the version or an error, unless the leading options were only abbreviated or combined.
        _add_command_overview(_ArgumentParser(program, **_build_help_options(purpose, examples)), commands).parse_args(
            argv[: index + 1]
        )
    command = importlib.import_module(commands[name])
    parser = _ArgumentParser(
        f"{program} {name}", **_build_help_options(command.PURPOSE, command.EXAMPLES.replace("multidiff", program))
    )
    command.add_arguments(parser)
    _add_verbosity(parser)
    # Only parse_intermixed_args allows options between positionals; only parse_args always honours `--`.
    parse = parser.parse_args if "--" in argv else parser.parse_intermixed_args
    return command, parse(leading_arguments + trailing_arguments, argparse.Namespace(command=name))


def _add_command_overview(parser: argparse.ArgumentParser, commands: Mapping[str, str]) -> argparse.ArgumentParser:
    parser.add_argument("-V", "--version", action="version", version=f"multidiff {__version__}")
    _add_verbosity(parser)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in commands.items():
        subparsers.add_parser(name, help=importlib.import_module(module).PURPOSE)
    return parser
