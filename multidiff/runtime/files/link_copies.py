"""Replaces symbolic links with copies, as tar does on Windows, where most users cannot create symlinks."""

import warnings
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence

from ..errors import OutputError, escape_text
from ..limits import MAX_MEMBERS
from ..links import resolve_links


def plan_link_copies(
    links: Iterable[str], link_destinations: Mapping[str, str], files: Sequence[str]
) -> dict[str, int]:
    """Map each of `links`, and each name under a linked directory, to the index in `files` of the file to copy."""
    file_indexes = {name: index for index, name in enumerate(files)}
    resolved_names = {link: (resolve_links(link, link_destinations) or [""])[-1] for link in links}
    copies = {
        link: file_indexes[resolved_name]
        for link, resolved_name in resolved_names.items()
        if resolved_name in file_indexes
    }
    file_indexes |= copies
    sorted_names = sorted(file_indexes)
    for link, resolved_name in resolved_names.items():
        if link in file_indexes:
            continue
        # A symlink to one of its ancestors would recurse forever. `0` is the character after `/`.
        is_directory = bool(resolved_name) and not link.startswith(f"{resolved_name}/")
        descendants = (
            sorted_names[
                bisect_left(sorted_names, f"{resolved_name}/") : bisect_left(sorted_names, f"{resolved_name}0")
            ]
            if is_directory
            else []
        )
        copies |= {link + name.removeprefix(resolved_name): file_indexes[name] for name in descendants}
        if len(copies) > MAX_MEMBERS:
            raise OutputError(
                f"{escape_text(link)}: replacing symlinks with copies would create more than {MAX_MEMBERS} files"
            )
        if not descendants:
            message = f"{escape_text(link)}: is skipped, because the symlink does not lead to a stored file"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return copies
