"""Implements the `list` command."""

import argparse
import json
from collections.abc import Sequence

from ..archive import Archive
from ..bases import describe_bases
from ..errors import format_names
from .arguments import add_archive_argument, add_base_option, add_json_option
from .console import Console
from .text import format_table

PURPOSE = "show an archive's members, and the stored size of each target"
EXAMPLES = "\n  multidiff list k.mdiff --json"

_NO_TARGET = "(none)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_archive_argument(parser)
    add_base_option(parser, "check that this is the base of an update")
    add_json_option(parser)


def run(arguments: argparse.Namespace, console: Console) -> None:
    with Archive(arguments.archive, base=arguments.base) as archive:
        print(_format_json(archive) if arguments.json else _format_text(archive))
        archive.check_envelope()


def _format_json(archive: Archive) -> str:
    report = {
        "size": archive.size,
        "id": archive.id,
        "bases": [base._asdict() for base in archive.bases],
        "targets": {target: cost for target, cost in archive.costs.items() if target is not None},
        "untargeted": archive.costs[None],
        "members": [member._asdict() for member in archive.members],
    }
    return json.dumps(report, indent=2)


def _format_text(archive: Archive) -> str:
    members: list[Sequence[str | int]] = [("NAME", "TARGET", "SIZE", "PARENT", "CODECS")]
    for member in archive.members:
        name = f"{member.name} -> {member.link}" if member.link else member.name
        members.append((name, member.target or "-", member.size, member.parent or "-", ",".join(member.codecs) or "-"))
    costs = [(target or _NO_TARGET, cost) for target, cost in archive.costs.items()]
    parts = [format_table(members), format_table([("TARGET", "STORED"), *costs, ("(whole archive)", archive.size)])]
    if repacked := [member.name for member in archive.members if not member.exact]:
        parts.append(
            f"Repacked, so equivalent but not byte for byte (their members are exact): {format_names(repacked)}"
        )
    if archive.bases:
        parts.append(f"An update, which needs {describe_bases(archive.bases)}")
    return "\n\n".join(parts)
