"""Opens wheels, so that the encoder sees their members. `runtime/wheels` rebuilds the zip files."""

import posixpath
import shutil
import threading
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import IO, TypeAlias

from multidiff.encoding.archive_formats import convert_format_errors, remove_zip64_field
from multidiff.encoding.scan.inputs import InputFile
from multidiff.runtime import limits
from multidiff.runtime.errors import escape_text, require
from multidiff.runtime.files.names import check_names
from multidiff.runtime.parallel import Progress, ProgressMeter, map_in_order
from multidiff.runtime.ranges import CHUNK_SIZE, Range, read_at
from multidiff.runtime.wheels import zip_headers
from multidiff.runtime.wheels.deflate import iter_deflate_chunks
from multidiff.runtime.wheels.layout import WheelLayout, format_layout
from multidiff.runtime.wheels.rebuilding import compute_sha256
from multidiff.runtime.wheels.stored_wheel import LAYOUT_NAME, SUMMARY_NAME, format_summary
from multidiff.runtime.wheels.zip_headers import DEFAULT_LEVEL, ZipMember

MemberOpener: TypeAlias = Callable[[zipfile.ZipFile, zipfile.ZipInfo], AbstractContextManager[IO[bytes]]]
_LEVELS = (DEFAULT_LEVEL, 9, 1, 2, 3, 4, 5, 7, 8)
"""From the most to the least common. A wrong level usually fails in the first block."""
_MEMBER_MODE = 0o644
_MAX_DEFLATE_EXPANSION = 1032


def is_reserved_name(name: str) -> bool:
    return posixpath.basename(name) in (LAYOUT_NAME, SUMMARY_NAME)


def _open_deflate_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    """`zipfile` decompresses the other methods without an output limit."""
    is_supported = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    require(is_supported, f"{escape_text(info.filename)} uses the compression method {info.compress_type}")
    return archive.open(info)


def open_wheel(
    wheel: InputFile,
    scratch_directory: Path,
    allow_inexact: bool,
    threads: int,
    progress: Progress | None,
    open_member: MemberOpener = _open_deflate_member,
) -> list[InputFile]:
    """Extract `wheel` into the new `scratch_directory`, and return the files that replace it in an archive.

    Raises Malformed if the wheel is invalid. Without `allow_inexact`, it is also raised if the wheel's bytes cannot be
    reproduced.
    """
    scratch_directory.mkdir()
    with (
        convert_format_errors(),
        wheel.path.open("rb", buffering=0) as raw_file,
        zipfile.ZipFile(wheel.path, metadata_encoding="utf-8") as archive,
    ):
        opener = _WheelOpener(wheel, raw_file.fileno(), archive, scratch_directory, allow_inexact, open_member)
        files, layout = opener.extract_members(threads, progress)
    wheel.check_unchanged()
    path = scratch_directory / "layout"
    path.write_bytes(format_layout(layout))
    layout_file = replace(
        wheel, name=f"{wheel.name}/{LAYOUT_NAME}", path=path, status=path.stat(), stored_mode=wheel.mode
    )
    summary = format_summary(wheel.size, layout.sha256 is not None)
    return [*files, layout_file, replace(layout_file, name=f"{wheel.name}/{SUMMARY_NAME}", label=None, link=summary)]


class _WheelOpener:
    def __init__(
        self,
        wheel: InputFile,
        descriptor: int,
        archive: zipfile.ZipFile,
        scratch_directory: Path,
        allow_inexact: bool,
        open_member: MemberOpener,
    ) -> None:
        self._wheel, self._descriptor, self._archive, self._infos = wheel, descriptor, archive, archive.infolist()
        self._scratch_directory, self._allow_inexact, self._open_member = scratch_directory, allow_inexact, open_member
        self._is_inexact = threading.Event()

    def extract_members(self, threads: int, progress: Progress | None) -> tuple[list[InputFile], WheelLayout]:
        self._check_members()
        members = list(map(self._describe_member, self._infos))
        skeleton = zip_headers.build_skeleton(members, [info.compress_size for info in self._infos])
        if skeleton.size != self._wheel.size or not all(self._has_bytes(*part) for part in skeleton.parts):
            self._mark_inexact("its headers differ from those that Python's zipfile writes")
        meter = ProgressMeter(progress, sum(member.size for member in members))

        def process_member(index: int) -> tuple[InputFile, int]:
            file = self._extract_member(members[index], index)
            level = members[index].level and self._find_level(file, self._infos[index], skeleton.data_offsets[index])
            meter.advance(file.size)
            return file, level

        results = map_in_order(process_member, range(len(members)), threads)
        meter.advance(0)
        files = [file for file, _ in results]
        if self._is_inexact.is_set():
            return files, WheelLayout([member.normalize(member.level) for member in members], None)
        members = [member._replace(level=level) for member, (_, level) in zip(members, results, strict=True)]
        return files, WheelLayout(members, compute_sha256(self._descriptor))

    def _check_members(self) -> None:
        names = [info.orig_filename for info in self._infos]
        require(len(set(names)) == len(names), "two of its members have the same name")
        for name in names:
            is_valid = "\0" not in name and not any(map(is_reserved_name, name.split("/")))
            require(is_valid, f"the name {escape_text(name)} is not allowed")
        check_names(
            [name for name in names if not name.endswith("/")], [name[:-1] for name in names if name.endswith("/")]
        )
        total_size = sum(info.file_size for info in self._infos)
        max_size = _MAX_DEFLATE_EXPANSION * self._wheel.size + limits.VENDOR_EXPANSION_SLACK
        require(total_size <= max_size, f"its members have {total_size} bytes, which exceeds the limit of {max_size}")

    def _describe_member(self, info: zipfile.ZipInfo) -> ZipMember:
        header = read_at(self._descriptor, Range(info.header_offset, zip_headers.LOCAL_HEADER.size))
        _, local_version, _, _, time, date, _, _, local_size, _, extra_size = zip_headers.LOCAL_HEADER.unpack(header)
        extra, local_zip64 = remove_zip64_field(info.extra), zip_headers.NO_ZIP64
        if extra_size > len(extra):
            local_zip64 = (
                zip_headers.ZIP64_SIZES if local_size == zip_headers.SEE_ZIP64 else zip_headers.ZIP64_FIELD_ONLY
            )
        return ZipMember(
            name=info.orig_filename,
            size=info.file_size,
            crc32=info.CRC,
            level=0 if info.compress_type == zipfile.ZIP_STORED else DEFAULT_LEVEL,
            flags=info.flag_bits,
            time=time,
            date=date,
            creator_version=info.create_system << 8 | info.create_version,
            local_version=local_version,
            central_version=info.extract_version,
            internal_attributes=info.internal_attr,
            external_attributes=info.external_attr,
            local_zip64=local_zip64,
            extra=extra.hex(),
        )

    def _extract_member(self, member: ZipMember, index: int) -> InputFile:
        """Files are named by index, so that a stored name cannot lead outside the scratch directory."""
        path, relative_name = self._scratch_directory / str(index), member.name.removesuffix("/")
        with self._open_member(self._archive, self._infos[index]) as stream, path.open("xb") as output:
            shutil.copyfileobj(stream, output, CHUNK_SIZE)
        path = self._scratch_directory if member.name.endswith("/") else path
        name = f"{self._wheel.name}/{relative_name}"
        file = InputFile(name, path, path.stat(), None, relative_name, stored_mode=_MEMBER_MODE)
        require(file.size == member.size, f"{escape_text(member.name)} has {file.size} bytes, expected {member.size}")
        return file

    def _find_level(self, file: InputFile, info: zipfile.ZipInfo, data_offset: int) -> int:
        """Return the level that gives the member's compressed bytes. The result is arbitrary for an inexact wheel."""
        content = file.map() if file.size else b""
        for level in () if self._is_inexact.is_set() else _LEVELS:
            position = data_offset
            for chunk in iter_deflate_chunks(content, Range(0, file.size), level):
                if not self._has_bytes(position, chunk):
                    break
                position += len(chunk)
            else:
                if position == data_offset + info.compress_size:
                    return level
        self._mark_inexact(f"zlib did not compress {escape_text(info.filename)}")
        return DEFAULT_LEVEL

    def _has_bytes(self, position: int, expected: bytes) -> bool:
        return read_at(self._descriptor, Range(position, len(expected))) == expected

    def _mark_inexact(self, cause: str) -> None:
        require(self._allow_inexact, cause)
        self._is_inexact.set()
