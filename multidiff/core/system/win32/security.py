"""Translates a file's owner and access control list (ACL) into a Unix owner and mode."""

# mypy: disable-error-code="empty-body"

from stat import S_ISVTX, S_IWOTH

from multidiff.core.language import I32, I64, U8, U16, U32, Bytes, Words, constant, helper, kernel, windows_api
from multidiff.core.language.primitives import copy, load, local_span, store
from multidiff.core.support.text import starts_with
from multidiff.core.system.windows import close_handle, get_current_process

TRUSTED, UNTRUSTED = 0, 1
"""The two owner IDs. An account that can take ownership of any file counts as the current user."""
DESCRIPTOR_SIZE = 256


def _encode_sid(authority: int, *subauthorities: int) -> bytes:
    return (
        bytes([1, len(subauthorities)])
        + authority.to_bytes(6, "big")
        + b"".join(n.to_bytes(4, "little") for n in subauthorities)
    )


_SYSTEM = constant(_encode_sid(5, 18))
_ADMINISTRATORS = constant(_encode_sid(5, 32, 544))
_INSTALLER = constant(_encode_sid(5, 80, 956008885, 3418522649, 1831038044, 1853292631, 2271478464))
# The authorities of creator-owner placeholders and of app containers, whose rights only restrict their user's.
_AUTHORITY_OFFSET, _CREATOR, _SANDBOX = 7, 3, 15
_OWNER_AND_ACL, _QUERY, _USER = 5, 8, 1
# Offsets in a security descriptor, in its ACL, in an access control entry, and in TOKEN_USER.
_CONTROL_OFFSET, _OWNER_OFFSET, _ACL_OFFSET, _HEADER_SIZE = 2, 4, 16, 20
_ACL_SIZE_OFFSET, _COUNT_OFFSET, _ACL_HEADER_SIZE = 2, 4, 8
_ENTRY_SIZE_OFFSET, _RIGHTS_OFFSET, _ENTRY_HEADER_SIZE = 2, 4, 8
_USER_OFFSET, _SUBAUTHORITY_COUNT_OFFSET = 16, 17
_DESCRIPTOR_REVISION, _ACL_REVISION = 1, 2
_MAX_USER_SIZE, _MAX_DESCRIPTOR_SIZE = 128, 8192
_ALLOWED, _DENIED, _INHERITED_ONLY, _INHERIT_TO_CHILDREN = 0, 1, 8, 3
# DELETE, FILE_DELETE_CHILD, WRITE_DAC, WRITE_OWNER and GENERIC_ALL. The second mask adds the write rights.
_REPLACE_RIGHTS = 0x10000 | 0x40 | 0x40000 | 0x80000 | 0x10000000
_WRITE_RIGHTS = _REPLACE_RIGHTS | 0x2 | 0x4 | 0x40000000
_DELETE_RIGHT, _ALL_ACCESS = 0x10000, 0x1F01FF
_SELF_RELATIVE_AND_PROTECTED = 0x8000 | 0x1000 | 0x4


@windows_api("NtQuerySecurityObject")
def _query_security(handle: int, information_class: U32, buffer: Bytes, capacity: U32, required_size: Words) -> I32: ...


@windows_api("NtOpenProcessToken")
def _open_token(process: int, access: U32, token: Words) -> I32: ...


@windows_api("NtQueryInformationToken")
def _query_token(token: int, information_class: U32, buffer: Bytes, capacity: U32, required_size: Words) -> I32: ...


@helper
def _get_user_sid(buffer: Bytes) -> Bytes:
    """Return the current user's security identifier (SID), stored in `buffer`. It is empty on failure."""
    token, size = local_span(I64, 1), 0
    if not _open_token(get_current_process(), _QUERY, token):
        if not _query_token(token[0], _USER, buffer, len(buffer), local_span(I64, 1)):
            size = 8 + 4 * buffer[_SUBAUTHORITY_COUNT_OFFSET]
        close_handle(token[0])
    return buffer[_USER_OFFSET : _USER_OFFSET + size]


@helper
def _is_trusted(sid: Bytes, user: Bytes) -> bool:
    is_user = len(user) > 0 and starts_with(sid, user)
    is_system = starts_with(sid, _SYSTEM) or starts_with(sid, _INSTALLER)
    return is_user or is_system or starts_with(sid, _ADMINISTRATORS)


@kernel
def get_owner_and_mode(file: int, is_drive_root: bool) -> tuple[int, int]:
    """Return the owner and mode of `file`.

    The sticky bit is set unless other users can replace the directory or its entries. A drive's root cannot be deleted.
    """
    descriptor, user = local_span(U8, _MAX_DESCRIPTOR_SIZE), _get_user_sid(local_span(U8, _MAX_USER_SIZE))
    if _query_security(file, _OWNER_AND_ACL, descriptor, len(descriptor), local_span(I64, 1)):
        return UNTRUSTED, S_IWOTH
    owner, position, granted = load(U32, descriptor, _OWNER_OFFSET), load(U32, descriptor, _ACL_OFFSET), 0
    if not owner or not position:
        return UNTRUSTED, S_IWOTH
    count, position = load(U16, descriptor, position + _COUNT_OFFSET), position + _ACL_HEADER_SIZE
    for _ in range(count):
        entry = descriptor[position:]
        sid = entry[_ENTRY_HEADER_SIZE:]
        is_harmless = entry[0] == _ALLOWED and (
            _is_trusted(sid, user) or sid[_AUTHORITY_OFFSET] in (_CREATOR, _SANDBOX)
        )
        if entry[0] != _DENIED and not entry[1] & _INHERITED_ONLY and not is_harmless:
            granted |= load(U32, entry, _RIGHTS_OFFSET)
        position += load(U16, entry, _ENTRY_SIZE_OFFSET)
    is_sticky = not granted & _REPLACE_RIGHTS & ~(_DELETE_RIGHT * is_drive_root)
    mode = (S_IWOTH if granted & _WRITE_RIGHTS else 0) | (S_ISVTX if is_sticky else 0)
    return TRUSTED if _is_trusted(descriptor[owner:], user) else UNTRUSTED, mode


@kernel
def write_private_descriptor(descriptor: Bytes) -> None:
    """Write a security descriptor into `descriptor`, which holds DESCRIPTOR_SIZE zeros.

    A directory with it inherits no rights, and its children inherit its owner's.
    """
    user = _get_user_sid(local_span(U8, _MAX_USER_SIZE))
    entries = descriptor[_HEADER_SIZE + _ACL_HEADER_SIZE :]
    size = _write_allow_entry(entries, user)
    size += _write_allow_entry(entries[size:], _SYSTEM)
    descriptor[0], descriptor[_HEADER_SIZE] = _DESCRIPTOR_REVISION, _ACL_REVISION
    store(U16, descriptor, _CONTROL_OFFSET, _SELF_RELATIVE_AND_PROTECTED)
    store(U32, descriptor, _ACL_OFFSET, _HEADER_SIZE)
    store(U16, descriptor, _HEADER_SIZE + _ACL_SIZE_OFFSET, _ACL_HEADER_SIZE + size)
    store(U16, descriptor, _HEADER_SIZE + _COUNT_OFFSET, 2)


@helper
def _write_allow_entry(entry: Bytes, sid: Bytes) -> int:
    entry[0], entry[1] = _ALLOWED, _INHERIT_TO_CHILDREN
    store(U16, entry, _ENTRY_SIZE_OFFSET, _ENTRY_HEADER_SIZE + len(sid))
    store(U32, entry, _RIGHTS_OFFSET, _ALL_ACCESS)
    copy(sid, entry[_ENTRY_HEADER_SIZE:])
    return _ENTRY_HEADER_SIZE + len(sid)
