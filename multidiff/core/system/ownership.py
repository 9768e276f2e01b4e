"""Checks whether another user could modify a file or a directory."""

# mypy: disable-error-code="empty-body"

from stat import S_ISVTX, S_IWGRP, S_IWOTH

from multidiff.core.language import Bytes, external, helper, kernel
from multidiff.core.language.primitives import address_of, is_windows, local
from multidiff.core.support.text import Chars, is_text_equal, parse_leading_number, split_text
from multidiff.core.system import pages
from multidiff.core.system.files import FileStatus, get_file_status, get_path_status
from multidiff.core.system.portable import NO_FILE, close_file, open_for_reading, read_at
from multidiff.core.system.process import get_user_id

_ROOT = 0
# The fields of a line in /etc/passwd and in /etc/group.
_NAME, _ID, _PRIMARY_GROUP, _MEMBERS = 0, 2, 3, 3


@external("getxattr")
def _getxattr(path: Chars, name: Chars, value: int, size: int) -> int: ...


@kernel
def is_private(path: Chars, status: FileStatus) -> bool:
    return status.owner == get_user_id() and not _is_writable_by_others(path, status)


@kernel
def protects_entries(path: Chars, status: FileStatus) -> bool:
    """Return whether no other user can replace this user's entries in the directory `path`.

    The owner of / is trusted too, because in a sandbox that is not always root.
    """
    root_status = local(FileStatus)
    is_root_owner = not is_windows() and get_path_status("/", root_status) and status.owner == root_status.owner
    is_trusted = status.owner in (_ROOT, get_user_id()) or is_root_owner
    return is_trusted and (status.mode & S_ISVTX != 0 or not _is_writable_by_others(path, status))


@helper
def _is_writable_by_others(path: Chars, status: FileStatus) -> bool:
    if status.mode & S_IWOTH:
        return True
    if is_windows() or not status.mode & S_IWGRP:
        return False
    # With an ACL, the group write bit is the mask for every user and group that the ACL names.
    return _getxattr(path, "system.posix_acl_access", 0, 0) > 0 or not _is_private_group(status.group)


@helper
def _is_private_group(group: int) -> bool:
    """Return whether `group` is this user's private group, which many systems create along with a umask of 002.

    Only the local files are read, because a name service loads libraries and may block on the network.
    """
    users, groups = _read_file("/etc/passwd"), _read_file("/etc/group")
    name = _find_sole_user(group, users)
    is_private_group = group != _ROOT and len(name) > 0 and _has_sole_member(name, group, groups)
    pages.unmap_pages(users)
    pages.unmap_pages(groups)
    return is_private_group


@helper
def _find_sole_user(group: int, users: Bytes) -> Bytes:
    """Return this user's name in `users`. It is empty if absent, or if `group` is another user's primary group."""
    name, remaining = users[:0], users
    while remaining:
        line, remaining = split_text(remaining, "\n")
        if parse_leading_number(_get_field(line, _ID))[0] == get_user_id():
            name = name if name else _get_field(line, _NAME)
        elif parse_leading_number(_get_field(line, _PRIMARY_GROUP))[0] == group:
            return users[:0]
    return name


@helper
def _has_sole_member(name: Bytes, group: int, groups: Bytes) -> bool:
    """Return whether `groups` defines `group` with the name `name` and with no other member."""
    is_listed, remaining = False, groups
    while remaining:
        line, remaining = split_text(remaining, "\n")
        if parse_leading_number(_get_field(line, _ID))[0] == group:
            members = _get_field(line, _MEMBERS)
            if not is_text_equal(_get_field(line, _NAME), name) or (
                len(members) > 0 and not is_text_equal(members, name)
            ):
                return False
            is_listed = True
    return is_listed


@helper
def _get_field(line: Bytes, index: int) -> Bytes:
    for _ in range(index):
        line = split_text(line, ":")[1]
    return split_text(line, ":")[0]


@helper
def _read_file(path: Chars) -> Bytes:
    file, status = open_for_reading(address_of(path)), local(FileStatus)
    if file == NO_FILE:
        return path[:0]
    text = pages.allocate_pages(status.size if get_file_status(file, status) else 0)
    size = read_at(file, 0, text)
    close_file(file)
    return pages.shrink_mapping(text, size if size == len(text) else 0)
