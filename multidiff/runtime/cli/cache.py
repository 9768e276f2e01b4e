"""Implements the `cache` command."""

import argparse
import json
import os
import warnings
from collections import defaultdict
from pathlib import Path

from ..errors import InputError, OutputError, escape_text
from ..files import eviction
from ..files.user_cache import (
    CODE_DIRECTORY,
    FILES_DIRECTORY,
    SIZE_VARIABLE,
    get_cache_directory,
    get_size_limit,
    prepare_default_directory,
)
from ..parallel import resolve_thread_count
from .arguments import add_json_option, add_threads_option
from .console import Console
from .text import format_count, format_size

PURPOSE = "show, fill or clear the cache of rebuilt files and code"
EXAMPLES = """
  multidiff cache
  multidiff cache --warm /opt/venv --arch 9.0
  multidiff cache --clear
  MULTIDIFF_CACHE_SIZE=1GB multidiff cache --trim"""

_CONTENTS = {CODE_DIRECTORY: "code of packed libraries", FILES_DIRECTORY: "files from Archive.path"}
_UNNAMED = "(no name recorded)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action_group = parser.add_mutually_exclusive_group()
    action_group.add_argument("--clear", action="store_true", help="remove all entries that no running process uses")
    action_group.add_argument(
        "--trim", action="store_true", help="remove the oldest entries until the size limit is met"
    )
    action_group.add_argument(
        "--warm", nargs="+", metavar="PATH", help="rebuild the code of packed files, or of directories"
    )
    parser.add_argument(
        "-a", "--arch", action="append", metavar="LIST", help="the GPUs to warm it for; default: MULTIDIFF_ARCH"
    )
    add_threads_option(parser)
    add_json_option(parser)


def run(arguments: argparse.Namespace, console: Console) -> None:
    limit = get_size_limit()
    if arguments.warm:
        _warm_cache(arguments, console)
    elif arguments.arch:
        raise InputError(f"--arch {escape_text(' '.join(arguments.arch))} requires --warm")
    with warnings.catch_warnings(record=True) as caught:
        root = get_cache_directory(always_warn=True)
    for warning in caught:
        console.print_message(f"multidiff: {warning.message}")
    entries_by_directory = {name: eviction.list_entries(root / name) for name in _CONTENTS}
    if arguments.clear or arguments.trim:
        previous_entries = [entry for entries in entries_by_directory.values() for entry in entries]
        for name in _CONTENTS:
            eviction.trim_directory(root / name, 0 if arguments.clear else limit)
        entries_by_directory = {name: eviction.list_entries(root / name) for name in _CONTENTS}
        remaining_paths = {entry.path for entries in entries_by_directory.values() for entry in entries}
        console.print_message(
            f"removed {_format_total([entry for entry in previous_entries if entry.path not in remaining_paths])}"
        )
    if arguments.json:
        summaries = {name: _summarize_entries(entries) for name, entries in entries_by_directory.items()}
        libraries = [
            {"name": name, **_summarize_entries(entries)}
            for name, entries in _group_by_library(entries_by_directory[CODE_DIRECTORY])
        ]
        print(json.dumps({"path": str(root), "limit": limit, **summaries, "libraries": libraries}, indent=2))
    elif arguments.clear:
        if in_use := [entry for entries in entries_by_directory.values() for entry in entries]:
            console.print_message(f"kept the entries that running processes use: {_format_total(in_use)}")
    elif not arguments.warm:
        print(escape_text(root))
        for name, entries in entries_by_directory.items():
            print(f"  {_CONTENTS[name]}: {_format_total(entries)} of at most {format_size(limit)}")
            for library, library_entries in _group_by_library(entries) if name == CODE_DIRECTORY else ():
                print(f"    {escape_text(library) or _UNNAMED}: {_format_total(library_entries)}")


def _warm_cache(arguments: argparse.Namespace, console: Console) -> None:
    from ..files import warming

    environment_arch = os.environ.get("MULTIDIFF_ARCH", "")
    if not arguments.arch and not environment_arch:
        raise InputError("--warm requires --arch or MULTIDIFF_ARCH, such as --arch 9.0")
    requests = warming.list_gpu_requests(arguments.arch or [environment_arch])
    request = warming.WarmRequest(
        requests, "" if arguments.arch else environment_arch, resolve_thread_count(arguments.threads)
    )
    directory, results = prepare_default_directory(CODE_DIRECTORY), []
    for path in arguments.warm:
        for warmed in warming.warm_path(Path(path), request):
            console.print_message(f"{escape_text(warmed.path)}: {format_size(warmed.size)} of code")
            results.append(warmed)
    required_size = sum(result.size for result in results)
    if required_size > get_size_limit() or not all(result.is_cached for result in results):
        raise OutputError(
            f"{escape_text(directory)}: the disk or {SIZE_VARIABLE} leaves no room for {format_size(required_size)}"
        )


def _group_by_library(entries: list[eviction.CacheEntryInfo]) -> list[tuple[str, list[eviction.CacheEntryInfo]]]:
    """Group the cache entries by library, in descending order of size."""
    by_library = defaultdict(list)
    for entry in entries:
        by_library[entry.library].append(entry)
    return sorted(by_library.items(), key=lambda pair: (-_summarize_entries(pair[1])["size"], pair[0]))


def _summarize_entries(entries: list[eviction.CacheEntryInfo]) -> dict[str, int]:
    return {"items": len(entries), "size": sum(entry.size for entry in entries)}


def _format_total(entries: list[eviction.CacheEntryInfo]) -> str:
    return f"{format_count(len(entries), 'item')}, {format_size(_summarize_entries(entries)['size'])}"
