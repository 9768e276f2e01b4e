"""The cache's location and size limit, and the check that no other user can modify it."""

from multidiff.core.cache.sizes import NO_SIZE, parse_size
from multidiff.core.language import Bytes, Struct, helper, kernel
from multidiff.core.language.primitives import is_windows, local
from multidiff.core.support.text import (
    PATH_MAX,
    Chars,
    Text,
    append_number,
    append_text,
    assign_text,
    concatenate_text,
    get_text_bytes,
    split_text,
    starts_with,
)
from multidiff.core.system import files
from multidiff.core.system.files import FileStatus
from multidiff.core.system.ownership import is_private, protects_entries
from multidiff.core.system.process import get_user_id, get_variable
from multidiff.runtime.files.user_cache import (
    CACHE_VARIABLE,
    CODE_DIRECTORY,
    DEFAULT_SIZE_LIMIT,
    PRIVATE,
    SHARED,
    SIZE_VARIABLE,
    UNAVAILABLE,
)

_MAX_ENTRY_NAME_SIZE = 128


class Cache(Struct):
    """The cache settings from the environment. Reading them accesses no file."""

    root: Text
    """An absolute path, or empty if there is no home directory."""
    is_root_configured: bool
    limit: int
    """The size limit of each subdirectory. It is the default if MULTIDIFF_CACHE_SIZE is not a valid size."""
    is_limit_configured: bool


@kernel
def read_environment(cache: Cache) -> None:
    configured_root = get_variable(CACHE_VARIABLE)
    if configured_root:
        files.make_absolute(configured_root, cache.root)
    else:
        _find_default_root(cache.root)
    limit = parse_size(get_variable(SIZE_VARIABLE))
    cache.is_root_configured, cache.is_limit_configured = len(configured_root) > 0, limit != NO_SIZE
    cache.limit = limit if cache.is_limit_configured else DEFAULT_SIZE_LIMIT


@helper
def _find_default_root(root: Text) -> None:
    if is_windows():
        if files.make_absolute(get_variable("LOCALAPPDATA"), root):
            append_text(root, "/multidiff")
    elif starts_with(get_variable("XDG_CACHE_HOME"), "/"):
        concatenate_text(root, get_variable("XDG_CACHE_HOME"), "/multidiff")
    elif starts_with(get_variable("HOME"), "/"):
        concatenate_text(root, get_variable("HOME"), "/.cache/multidiff")


@kernel
def prepare_directory(root: Bytes, name: Chars, path: Text) -> int:
    """Create the directory `name` in `root`, top down, so that nothing is created in another user's directory.

    If the result is PRIVATE, `path` receives the directory's path with symlinks resolved, because the owner of a
    symlink's directory could redirect it later. Otherwise `path` receives the directory that is SHARED or UNAVAILABLE.
    """
    real_path, status, prefix_size = local(Text), local(FileStatus), files.get_root_length()
    is_resolved = (
        len(root) > 0 and files.make_absolute(root, path) and _resolve_existing_prefix(get_text_bytes(path), real_path)
    )
    assign_text(path, "")
    if not is_resolved or real_path.size > PATH_MAX - _MAX_ENTRY_NAME_SIZE:
        return UNAVAILABLE
    root_size = real_path.size
    append_text(real_path, "/")
    append_text(real_path, name)
    remaining = get_text_bytes(real_path)[prefix_size:]
    assign_text(path, get_text_bytes(real_path)[:prefix_size])
    while True:
        if not files.get_path_status(get_text_bytes(path), status):
            files.make_private_directory(get_text_bytes(path))
            if not files.get_path_status(get_text_bytes(path), status):
                return UNAVAILABLE
        if not status.is_directory:
            return UNAVAILABLE
        is_ancestor = path.size < root_size
        if not (
            protects_entries(get_text_bytes(path), status) if is_ancestor else is_private(get_text_bytes(path), status)
        ):
            return SHARED
        if not remaining:
            return PRIVATE
        remaining = split_text(remaining, "/")[1]
        assign_text(
            path,
            get_text_bytes(real_path)[: real_path.size - len(remaining) - 1]
            if remaining
            else get_text_bytes(real_path),
        )


@kernel
def append_untrusted_reason(path: Bytes, message: Text) -> None:
    """Append the mode and owner of `path`, which `prepare_directory` found SHARED, and the fix. The caller names it."""
    status = local(FileStatus)
    files.get_path_status(path, status)
    is_owned = status.owner == get_user_id()
    append_text(message, "is not private (")
    if is_windows():
        append_text(message, "its ACL lets other users write" if is_owned else "another user owns it")
    else:
        append_text(message, "mode ")
        for shift in range(9, -1, -3):
            append_number(message, status.mode >> shift & 7)
        append_text(message, ", owner ID ")
        append_number(message, status.owner)
    append_text(message, "); ")
    if is_owned:
        append_text(message, "remove their write access, or " if is_windows() else "run `chmod go-w` on it, or ")
    append_text(message, "point MULTIDIFF_CACHE_DIR at a directory that you own and only you can write")


@kernel
def append_uncached_reason(cache: Cache, message: Text) -> None:
    """Append why the loader has no directory for its entries, for its debug output."""
    path = local(Text)
    if cache.limit <= 0:
        append_text(message, "MULTIDIFF_CACHE_SIZE is 0")
    elif prepare_directory(get_text_bytes(cache.root), CODE_DIRECTORY, path) == SHARED:
        append_text(message, get_text_bytes(path))
        append_text(message, " ")
        append_untrusted_reason(get_text_bytes(path), message)
    elif path.size:
        append_text(message, "cannot create the directory ")
        append_text(message, get_text_bytes(path))
    else:
        append_text(message, "neither MULTIDIFF_CACHE_DIR nor the home directory gives a usable path")


@helper
def _resolve_existing_prefix(path: Bytes, real_path: Text) -> bool:
    """Set `real_path` to the resolved form of the longest existing prefix of `path`, followed by the remainder."""
    prefix, prefix_size = local(Text), files.get_root_length()
    while len(path) > prefix_size and path[len(path) - 1] == ord("/"):
        path = path[: len(path) - 1]
    for end in range(len(path), prefix_size - 2, -1):
        is_component_boundary = end == len(path) or path[end] == ord("/")
        if is_component_boundary and files.resolve_path(concatenate_text(prefix, path[:end], "/"), real_path):
            if real_path.size == prefix_size and end < len(path):
                real_path.size -= 1  # The remainder starts with a slash.
            append_text(real_path, path[end:])
            return True
    return False
