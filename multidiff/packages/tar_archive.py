"""Reads and edits tar files, whether compressed or not. Members that are not edited are copied byte for byte."""

import copy
import io
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple, Self

from multidiff.encoding.archive_formats import convert_format_errors
from multidiff.packages.compression import read_chunks
from multidiff.packages.interface import OpenContext
from multidiff.packages.tar_headers import TarMember, format_header, normalize_member_name, read_members, resize_header
from multidiff.packages.tar_storage import MemberReader, TarStorage
from multidiff.runtime.errors import Malformed, require
from multidiff.runtime.limits import MIB
from multidiff.runtime.parallel import ProgressMeter
from multidiff.runtime.ranges import Range

MAX_TRAILER_SIZE = 16 * MIB


class NewMember(NamedTuple):
    info: tarfile.TarInfo
    contents: Path | None = None


@dataclass
class TarEdits:
    replaced: dict[TarMember, Path] = field(default_factory=dict)
    """The new contents of regular members, which their hard links share."""
    removed: set[TarMember] = field(default_factory=set)
    """If a hard link outlives its target, it becomes a regular member."""
    inserted: dict[TarMember | None, list[NewMember]] = field(default_factory=dict)
    """Keyed by the preceding member, which may be a removed one, or by None for the start."""


class TarArchive:
    """All methods raise Malformed for damage and for input beyond a limit."""

    def __init__(self, source: Path | IO[bytes], context: OpenContext, stored_size: int) -> None:
        """`source` has `stored_size` bytes. A stream is read to its end here, and is not closed."""
        with ExitStack() as cleanup, convert_format_errors():
            self._storage = TarStorage(source, context, cleanup)
            try:
                self.members = read_members(self._storage, stored_size, context.budget)
            except IndexError as error:
                raise Malformed("it is truncated in the map of a sparse file") from error
            self.has_end_marker = self._check_trailer()
            self.compression, self.size = self._storage.compression, self._storage.size
            self._cleanup = cleanup.pop_all()

    def open_member(self, member: TarMember) -> IO[bytes]:
        """Open a regular member or a hard link to one. Any number of threads may read at the same time."""
        member = member.target or member
        return io.BufferedReader(MemberReader(self._storage, member.info.offset_data, member.extents, member.info.size))

    def estimate_stored_size(self, member: TarMember) -> int:
        """Return the share of the compressed stream that the data of `member` takes."""
        start = member.info.offset_data
        end = min(start + member.info.size, member.end)
        return self._storage.estimate_stored_offset(end) - self._storage.estimate_stored_offset(start)

    def generate_chunks(self, edits: TarEdits | None = None, meter: ProgressMeter | None = None) -> Iterator[bytes]:
        """Yield the uncompressed archive with `edits`. `meter` advances by `size` in total."""
        meter, remaining_size = meter or ProgressMeter(None, 0), self.size
        for chunk in self._generate_edited(edits or TarEdits()):
            yield chunk
            meter.advance(step := min(len(chunk), remaining_size))
            remaining_size -= step
        meter.advance(remaining_size)

    def _generate_edited(self, edits: TarEdits) -> Iterator[bytes]:
        position = 0
        removed_paths = {member.path for member in edits.removed}
        data_names: dict[TarMember, str] = {}
        """The name under which the data of each member is in the output."""
        yield from _generate_new_members(edits, None)
        for member in self.members:
            info, target = member.info, member.target
            # A global extended header belongs to no member.
            yield from self._storage.read_chunks(position, info.offset)
            position = member.end
            if member in edits.removed:
                pass
            elif target and target not in data_names:
                data_names[target] = info.name
                yield from self._generate_promoted_link(member, target, edits.replaced.get(target))
            elif target and normalize_member_name(info.linkname) in removed_paths:
                yield format_header(info, tarfile.LNKTYPE, 0, data_names[target])
            else:
                data_names[member] = info.name
                yield from self._generate_member(member, edits.replaced.get(member))
            if member in edits.inserted:
                yield bytes(0 if member in edits.removed or member in edits.replaced else _get_padding_size(position))
                yield from _generate_new_members(edits, member)
        yield from self._storage.read_chunks(position, self.size)

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_trailer(self) -> bool:
        """Return whether a block of zeros follows the members. `tarfile` takes a damaged header for the end, too."""
        start = self.members[-1].end if self.members else 0
        self._storage.load_trailer(start + MAX_TRAILER_SIZE + 1)
        trailer = self._storage.read_range(Range(start, min(self._storage.size - start, MAX_TRAILER_SIZE + 1)))
        if trailer.strip(b"\0"):
            require(len(trailer) >= tarfile.BLOCKSIZE, f"it is truncated in the header at offset {start}")
            require(not any(trailer[: tarfile.BLOCKSIZE]), f"the header at offset {start} is damaged")
            raise Malformed(f"data follows the end-of-archive marker at offset {start}")
        require(len(trailer) <= MAX_TRAILER_SIZE, f"its final padding exceeds the limit of {MAX_TRAILER_SIZE} bytes")
        return len(trailer) >= tarfile.BLOCKSIZE

    def _generate_member(self, member: TarMember, contents: Path | None) -> Iterator[bytes]:
        info = member.info
        if contents:
            header = self._storage.read_range(Range(info.offset, info.offset_data - info.offset))
            yield resize_header(info, header, contents.stat().st_size)
            yield from _generate_data(contents.open("rb"))
        else:
            yield from self._storage.read_chunks(info.offset, member.end)

    def _generate_promoted_link(self, link: TarMember, target: TarMember, contents: Path | None) -> Iterator[bytes]:
        """Yield the removed `target` under the name of `link`. Extraction ignores a hard link's own attributes."""
        info = copy.copy(target.info)
        info.name = link.info.name
        if info.isreg():
            yield format_header(info, tarfile.REGTYPE, contents.stat().st_size if contents else info.size, "")
            yield from _generate_data(contents.open("rb") if contents else self.open_member(target))
        else:
            yield format_header(info, info.type, 0, info.linkname)


def _generate_new_members(edits: TarEdits, predecessor: TarMember | None) -> Iterator[bytes]:
    for info, contents in edits.inserted.get(predecessor, ()):
        yield format_header(info, info.type, contents.stat().st_size if contents else 0, info.linkname)
        if contents:
            yield from _generate_data(contents.open("rb"))


def _generate_data(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield the contents of `stream` with their padding, and close it."""
    size = 0
    with stream:
        for chunk in read_chunks(stream):
            size += len(chunk)
            yield chunk
    yield bytes(_get_padding_size(size))


def _get_padding_size(size: int) -> int:
    return -size % tarfile.BLOCKSIZE
