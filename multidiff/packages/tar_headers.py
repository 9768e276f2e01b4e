"""Parses tar headers with `tarfile`, within limits, and writes the headers of changed and new members."""

import copy
import posixpath
import re
import tarfile
from dataclasses import dataclass
from typing import IO, cast

from multidiff.packages.expansion import ExpansionBudget
from multidiff.packages.tar_storage import TarStorage
from multidiff.runtime.errors import require
from multidiff.runtime.limits import MIB
from multidiff.runtime.ranges import Range

MAX_MEMBER_COUNT = 1 << 20
# A real member takes more than 16 compressed bytes. A small bomb would otherwise be refused only after a minute.
MEMBER_COUNT_SLACK, MIN_STORED_SIZE_PER_MEMBER = 1 << 16, 16
MAX_HEADER_SIZE = MIB
"""The limit for one member, with its extended headers and its sparse map."""
HEADERS_SIZE_SLACK, MAX_MEAN_HEADER_SIZE = 16 * MIB, 4096
# `tarfile` copies the global records into every member.
MAX_GLOBAL_RECORD_COUNT = 64

_ENCODING, _ENCODING_ERRORS = "utf-8", "surrogateescape"
_SIZE_FIELD, _CHECKSUM_FIELD, _TYPE_FIELD = slice(124, 136), slice(148, 156), slice(156, 157)
_PAX_TYPES = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)
_PAX_RECORD_START = re.compile(rb"([0-9]{1,20}) [^=]+=")
_LONG_NUMBER = re.compile(rb"(?<![0-9])[0-9]{256}")
_OCTAL_FIELD = re.compile(rb"( *[0-7]+)([ \0]*)")
_SPARSE_PREFIX = "GNU.sparse."


@dataclass(eq=False)
class TarMember:
    info: tarfile.TarInfo
    path: str
    """Normalized and relative. It is empty for the root directory, and may start with `..`."""
    end: int
    """The offset after the member's padded data."""
    target: "TarMember | None" = None
    """For a hard link, the earlier member that has the data, if this archive contains it."""

    @property
    def extents(self) -> list[Range]:
        """The ranges of a regular file that are stored, which excludes the holes of a sparse file."""
        sparse_map = cast(list[tuple[int, int]] | None, self.info.sparse)
        return [Range(*pair) for pair in ([(0, self.info.size)] if sparse_map is None else sparse_map) if pair[1]]


class _HeaderReader:
    """The file object from which `tarfile` reads headers. It enforces the limits that `tarfile` lacks."""

    def __init__(self, storage: TarStorage) -> None:
        self._storage, self._position, self._is_pax_next = storage, 0, False
        self._header_size, self._available_size = 0, HEADERS_SIZE_SLACK

    def start_member(self) -> None:
        self._header_size, self._is_pax_next = 0, False
        self._available_size += MAX_MEAN_HEADER_SIZE

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        start = self._position
        self._header_size += size
        self._available_size -= size
        require(
            size >= 0 and self._header_size <= MAX_HEADER_SIZE,
            f"the header at offset {start} has size {self._header_size}, and the limit is {MAX_HEADER_SIZE} bytes",
        )
        require(self._available_size >= 0, f"its headers exceed the limit of {MAX_MEAN_HEADER_SIZE} bytes on average")
        self._storage.load(start + size)
        data = self._storage.read_range(Range(start, max(min(size, self._storage.size - start), 0)))
        if self._is_pax_next:
            _check_pax_records(data, start)
        self._is_pax_next = not self._is_pax_next and _is_pax_header(data)
        self._position += len(data)
        return data


def _is_pax_header(block: bytes) -> bool:
    return len(block) == tarfile.BLOCKSIZE and block[_TYPE_FIELD] in _PAX_TYPES and _has_valid_checksum(block)


def _has_valid_checksum(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, _ENCODING, _ENCODING_ERRORS)
    except tarfile.HeaderError:
        return False
    return True


def _check_pax_records(data: bytes, offset: int) -> None:
    """Before Python 3.11.10, `tarfile` takes quadratic time for overlapping records and for long runs of digits."""
    cause, position = f"the extended header at offset {offset} is damaged", 0
    require(not _LONG_NUMBER.search(data), cause)
    while match := _PAX_RECORD_START.match(data, position):
        position += int(match[1])
        require(match.end() < position <= len(data), cause)
    require(not data[position:].strip(b"\0"), cause)


def read_members(storage: TarStorage, stored_size: int, budget: ExpansionBudget | None) -> list[TarMember]:
    """Read up to the first block that is not a header. Raises Malformed and the exceptions of `tarfile`."""
    max_count = min(MEMBER_COUNT_SLACK + stored_size // MIN_STORED_SIZE_PER_MEMBER, MAX_MEMBER_COUNT)
    reader = _HeaderReader(storage)
    archive = tarfile.TarFile(fileobj=cast(IO[bytes], reader), encoding=_ENCODING, errors=_ENCODING_ERRORS)
    members: list[TarMember] = []
    data_members: dict[str, TarMember | None] = {}
    while info := archive.next():
        require(len(members) < max_count, f"its member count exceeds the limit of {max_count}")
        require(
            len(archive.pax_headers) <= MAX_GLOBAL_RECORD_COUNT,
            f"its {len(archive.pax_headers)} global header records exceed the limit of {MAX_GLOBAL_RECORD_COUNT}",
        )
        info.name = info.pax_headers.get(f"{_SPARSE_PREFIX}name", info.name)
        member = TarMember(info, normalize_member_name(info.name), archive.offset)
        member.target = data_members.get(normalize_member_name(info.linkname)) if info.islnk() else None
        data_members[member.path] = member.target if info.islnk() else member
        data_end = _find_data_end(member)
        # Holes and hard links take no space, but they are read like other data.
        if budget and (member.target or info.sparse is not None):
            budget.consume((member.target or member).info.size)
        storage.load(member.end)
        require(data_end <= storage.size, f"it is truncated in {info.name}, at offset {storage.size}")
        members.append(member)
        # Some writers of image layers omit the padding of the last member.
        if storage.size < member.end:
            member.end = storage.size
            break
        reader.start_member()
    return members


def _find_data_end(member: TarMember) -> int:
    """Raises Malformed unless the extents are in order, and within both the file and the member."""
    info, position, data_end = member.info, 0, member.info.offset_data
    cause = f"{info.name} has the invalid size {info.size}, or an invalid sparse map"
    for extent in member.extents if info.isreg() else ():
        require(position <= extent.start < extent.end, cause)
        position, data_end = extent.end, data_end + extent.size
    require(position <= info.size and data_end <= member.end, cause)
    return data_end


def normalize_member_name(name: str) -> str:
    path = posixpath.normpath(name.lstrip("/"))
    return "" if path == "." else path


def create_member_info(path: str, member_type: bytes, mode: int, template: TarMember) -> tarfile.TarInfo:
    """Return a header with the owner, the time and the leading `./` or `/` of `template`."""
    prefix = template.info.name.removesuffix(template.path)
    info = tarfile.TarInfo(prefix + path if prefix in ("./", "/") else path)
    info.type, info.mode = member_type, mode
    for name in ("uid", "gid", "uname", "gname", "mtime"):
        setattr(info, name, getattr(template.info, name))
    return info


def format_header(template: tarfile.TarInfo, member_type: bytes, size: int, link_name: str) -> bytes:
    """Return the header blocks of `template` with the given fields. Its other extended records are kept."""
    info = copy.copy(template)
    info.type, info.size, info.linkname = member_type, size, link_name
    info.pax_headers = {
        key: value
        for key, value in template.pax_headers.items()
        if key not in ("size", "path", "linkpath") and not key.startswith(_SPARSE_PREFIX)
    }
    return info.tobuf(tarfile.PAX_FORMAT, _ENCODING, _ENCODING_ERRORS)


def resize_header(info: tarfile.TarInfo, header: bytes, size: int) -> bytes:
    """Return the header blocks `header` of a regular file with a new `size`.

    If possible only the digits of the size and the checksum change, so that the opposite edit restores every byte.
    """
    if info.sparse is None and "size" not in info.pax_headers:
        block = bytearray(header[-tarfile.BLOCKSIZE :])
        if _write_octal(block, _SIZE_FIELD, size):
            checksum = sum(block) - sum(block[_CHECKSUM_FIELD]) + ord(" ") * len(block[_CHECKSUM_FIELD])
            if _write_octal(block, _CHECKSUM_FIELD, checksum):
                return header[: -tarfile.BLOCKSIZE] + block
    return format_header(info, tarfile.REGTYPE, size, "")


def _write_octal(block: bytearray, field: slice, value: int) -> bool:
    """Keep the field's width and terminator. Returns False if it is not octal, or if `value` does not fit."""
    match = _OCTAL_FIELD.fullmatch(block[field])
    if not match or value >= 8 ** len(match[1]):
        return False
    block[field] = b"%0*o%b" % (len(match[1]), value, match[2])
    return True
