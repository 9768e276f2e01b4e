"""Resolves symbolic links among the names of one archive."""

from collections.abc import Mapping

from .limits import MAX_PATH_LENGTH, MAX_SYMLINK_HOPS


def resolve_links(name: str, links: Mapping[str, str]) -> list[str]:
    """Return the symlinks traversed from `name`, then the final name. Empty if they loop or leave the archive."""
    link_chain: list[str] = []
    resolved = ""
    pending = name.split("/")[::-1]
    while pending:
        component = pending.pop()
        if component == "..":
            if not resolved:
                return []
            resolved = resolved.rpartition("/")[0]
        elif component not in ("", "."):
            candidate = f"{resolved}/{component}" if resolved else component
            if len(candidate) >= MAX_PATH_LENGTH:
                return []
            if candidate not in links:
                resolved = candidate
            elif links[candidate].startswith("/") or len(link_chain) == MAX_SYMLINK_HOPS:
                return []
            else:
                link_chain.append(candidate)
                pending += links[candidate].split("/")[::-1]
    return [*link_chain, resolved]
