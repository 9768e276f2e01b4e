"""The operations on zip members that `zipfile` lacks.

`zipfile` decompresses bzip2 and LZMA without an output limit, has no zstd before Python 3.14, and cannot write a member
that is already compressed. It also changes the encoding of names, and ignores the extra fields of local headers.
"""

import bz2
import copy
import io
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import zstandard

from multidiff.encoding.archive_formats import filter_extra_fields, remove_zip64_field
from multidiff.packages import compression
from multidiff.packages.compression import read_chunks
from multidiff.runtime.parallel import ProgressMeter
from multidiff.runtime.ranges import Range, read_at, split_into_chunks

_ZIP_ZSTANDARD = 93
COMPRESSIONS = {
    zipfile.ZIP_STORED: compression.NO_COMPRESSION,
    zipfile.ZIP_DEFLATED: compression.DEFLATE,
    zipfile.ZIP_BZIP2: compression.BZIP2,
    zipfile.ZIP_LZMA: compression.ZIP_LZMA,
    _ZIP_ZSTANDARD: compression.ZSTD,
}
"""Keyed by zip method."""

_LZMA_END_MARKER_FLAG, _DATA_DESCRIPTOR_FLAG, _UTF8_FLAG = 2, 8, 0x800
_OWNER_FIELD_IDS = (0x7875, 0x5455)
"""The fields of Info-ZIP with the user and group IDs, and with the times in UTC."""
_UNIX_SYSTEM = 3
_LOCAL_HEADER = struct.Struct("<26xHH")
_LZMA_HEADER = struct.Struct("<4xBI")
_MIN_LZMA_DICTIONARY_SIZE = 4096


class CompressedMember(NamedTuple):
    """A member whose compressed bytes start at `offset` in the file `path`."""

    info: zipfile.ZipInfo
    path: Path
    offset: int
    local_extra: bytes
    """The extra fields of the local header, which may have more than those of the central directory."""


class _VerbatimInfo(zipfile.ZipInfo):
    """Writes the name in the encoding in which it was read. Tools read a name without the UTF-8 flag as bytes."""

    def __init__(self, template: zipfile.ZipInfo) -> None:
        for name in zipfile.ZipInfo.__slots__:
            if hasattr(template, name):
                setattr(self, name, getattr(template, name))

    def _encodeFilenameFlags(self) -> tuple[bytes, int]:
        return _get_name_bytes(self), self.flag_bits


class _CheckedReader(io.RawIOBase):
    """Reads exactly `info.file_size` bytes from `stream`, and checks their CRC-32."""

    def __init__(self, stream: IO[bytes], info: zipfile.ZipInfo) -> None:
        self._stream, self._info, self._remaining_size, self._crc = stream, info, info.file_size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._remaining_size:
            return 0
        data = self._stream.read(min(len(buffer), self._remaining_size))
        if not data:
            raise zipfile.BadZipFile(f"{self._info.filename} is truncated by {self._remaining_size} bytes")
        buffer[: len(data)] = data
        self._remaining_size -= len(data)
        self._crc = zlib.crc32(data, self._crc)
        if not self._remaining_size and self._crc != self._info.CRC:
            raise zipfile.BadZipFile(f"{self._info.filename} has CRC-32 {self._crc:08x}, not {self._info.CRC:08x}")
        return len(data)


def _get_name_bytes(info: zipfile.ZipInfo) -> bytes:
    return info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_FLAG else "cp437")


def decode_name(info: zipfile.ZipInfo) -> str:
    """Names are taken as UTF-8 even without the flag, which Info-ZIP and some builders of wheels do not set."""
    return _get_name_bytes(info).decode(errors="surrogateescape").replace("\\", "/")


def create_info(name: str, mode: int, template: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """Return the header of an empty member, with the owner and the time of `template`."""
    is_utf8 = not name.isascii() and name.isprintable()
    info = zipfile.ZipInfo(
        name if is_utf8 else name.encode(errors="surrogateescape").decode("cp437"), template.date_time
    )
    info.flag_bits, info.CRC = _UTF8_FLAG if is_utf8 else 0, 0
    info.create_system, info.external_attr = _UNIX_SYSTEM, mode << 16
    info.extra = filter_extra_fields(template.extra, lambda field_id: field_id in _OWNER_FIELD_IDS)
    return info


@contextmanager
def open_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    if info.compress_type not in COMPRESSIONS:
        raise zipfile.BadZipFile(f"{info.filename} uses the unsupported compression method {info.compress_type}")
    if info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with archive.open(info) as stream:
            yield stream
        return
    # For a stored member without a CRC, `zipfile` validates the local header and returns the compressed bytes.
    raw_info = copy.copy(info)
    raw_info.compress_type, raw_info.file_size = zipfile.ZIP_STORED, info.compress_size
    del raw_info.CRC
    with archive.open(raw_info) as raw_stream, _open_decompressor(raw_stream, info) as stream:
        yield io.BufferedReader(_CheckedReader(stream, info))


def _open_decompressor(raw_stream: IO[bytes], info: zipfile.ZipInfo) -> IO[bytes]:
    if info.compress_type == zipfile.ZIP_BZIP2:
        return cast(IO[bytes], bz2.BZ2File(raw_stream))
    if info.compress_type == _ZIP_ZSTANDARD:
        return zstandard.ZstdDecompressor().stream_reader(raw_stream, read_across_frames=True)
    properties, dictionary_size = _LZMA_HEADER.unpack(raw_stream.read(_LZMA_HEADER.size))
    lzma_filter = {
        "id": lzma.FILTER_LZMA1,
        "lc": properties % 9,
        "lp": properties // 9 % 5,
        "pb": properties // 45,
        "dict_size": max(min(dictionary_size, info.file_size), _MIN_LZMA_DICTIONARY_SIZE),
    }
    return lzma.LZMAFile(raw_stream, format=lzma.FORMAT_RAW, filters=[lzma_filter])


def locate_member(info: zipfile.ZipInfo, archive_path: Path) -> CompressedMember:
    with archive_path.open("rb") as stream:
        name_size, extra_size = _LOCAL_HEADER.unpack(
            read_at(stream.fileno(), Range(info.header_offset, _LOCAL_HEADER.size))
        )
        extra_range = Range(info.header_offset + _LOCAL_HEADER.size + name_size, extra_size)
        return CompressedMember(info, archive_path, extra_range.end, read_at(stream.fileno(), extra_range))


def compress_member(
    template: CompressedMember, contents: Path, output: Path, effort: int, meter: ProgressMeter
) -> CompressedMember:
    """Compress `contents` into `output`, as a member with the name, date, mode and method of `template`."""
    info = copy.copy(template.info)
    info.file_size, info.CRC = contents.stat().st_size, 0
    info.flag_bits &= _UTF8_FLAG
    info.flag_bits |= _LZMA_END_MARKER_FLAG if info.compress_type == zipfile.ZIP_LZMA else 0

    def read_contents() -> Iterator[bytes]:
        with contents.open("rb") as stream:
            for chunk in read_chunks(stream):
                info.CRC = zlib.crc32(chunk, info.CRC)
                yield chunk
                meter.advance(len(chunk))

    with output.open("wb") as stream:
        stream.writelines(COMPRESSIONS[info.compress_type].compress_chunks(read_contents(), effort))
        info.compress_size = stream.tell()
    return CompressedMember(info, output, 0, template.local_extra)


def write_archive(path: Path, members: Iterable[CompressedMember], comment: bytes, meter: ProgressMeter) -> None:
    with path.open("wb") as output, zipfile.ZipFile(output, "w") as archive:
        archive.comment = comment
        for template, source, offset, local_extra in members:
            info = _VerbatimInfo(template)
            info.extra, info.header_offset = remove_zip64_field(local_extra), output.tell()
            info.flag_bits &= ~_DATA_DESCRIPTOR_FLAG
            output.write(info.FileHeader())
            info.extra = remove_zip64_field(template.extra)
            with source.open("rb") as stream:
                for chunk in split_into_chunks(Range(offset, info.compress_size)):
                    meter.advance(output.write(read_at(stream.fileno(), chunk)))
            archive.filelist.append(info)
        archive.start_dir = output.tell()
