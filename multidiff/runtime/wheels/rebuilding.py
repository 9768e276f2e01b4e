"""Writes the zip file of a wheel that an archive stores as its members."""

import hashlib
import mmap
import os
from pathlib import Path

from .. import system
from ..assembly import Assembler, SharedOutput
from ..catalog import Catalog, MemberId
from ..errors import Malformed, attach_error_path, require
from ..files.spool import Spool
from ..parallel import Progress, ProgressMeter, map_in_order, split_into_stages
from ..ranges import Range, read_at, split_into_chunks, write_at
from ..reader import Reader
from ..schema import FileType
from .deflate import iter_deflate_chunks
from .layout import parse_layout
from .stored_wheel import StoredWheel
from .zip_headers import ZipMember, ZipSkeleton, build_skeleton

_DEFLATE_WEIGHT = 3
"""The time that compressing a byte takes, relative to decoding it."""


class WheelRebuilder:
    """The constructor and the methods raise Malformed. Temporary files are created beside the output."""

    def __init__(self, reader: Reader, wheel: StoredWheel, threads: int) -> None:
        self._reader, self._catalog, self._threads = reader, Catalog(reader.index), threads
        self._files = {
            name + "/" * (self._catalog.get_file_type(file) == FileType.DIRECTORY): file
            for name, file in wheel.member_files.items()
        }
        require(not any(map(self._catalog.is_repacked, self._files.values())), "a wheel's member lacks a recipe")
        sizes = {name: reader.index.file_sizes[file] for name, file in self._files.items()}
        self._members, self._sha256 = parse_layout(reader.read_member(wheel.layout_file), sizes)
        stored_members = [member.normalize(level=0) for member in self._members]
        self.uncompressed_skeleton = build_skeleton(stored_members, [member.size for member in stored_members])

    def write_uncompressed(self, path: Path, progress: Progress | None = None) -> None:
        """Write a wheel with the same members, all stored.

        Every offset is known in advance, so each decoded block is copied straight to its final position.
        """
        members, skeleton = self._members, self.uncompressed_skeleton
        _write_skeleton(path, skeleton)
        member_ids = {index: MemberId(self._files[member.name]) for index, member in enumerate(members) if member.size}
        with Spool(path.parent) as spool:
            output = SharedOutput(path, skeleton.data_offsets)
            assembler = Assembler(self._reader, self._catalog, path.parent, spool, shared_output=output)
            all_entries = range(len(self._reader.index.entries))
            if failures := assembler.assemble_members(member_ids, all_entries, self._threads, progress):
                raise Malformed(failures[min(failures)])

    def write_original(self, path: Path, progress: Progress | None = None) -> None:
        """Write the wheel with its members compressed, and check its digest if it is stored exactly."""
        decoding, compressing = split_into_stages(progress, 1, _DEFLATE_WEIGHT)
        self.write_uncompressed(path, decoding)
        with attach_error_path(path), Spool(path.parent) as spool:
            chunk_lists = self._compress_members(path, spool, compressing)
            path.unlink()
            skeleton = build_skeleton(self._members, [sum(chunk.size for chunk in chunks) for chunks in chunk_lists])
            _write_skeleton(path, skeleton)
            with path.open("r+b", buffering=0) as file:
                for position, chunks in zip(skeleton.data_offsets, chunk_lists, strict=True):
                    for chunk in chunks:
                        write_at(file.fileno(), position, spool.read(chunk))
                        position += chunk.size
                is_intact = self._sha256 is None or compute_sha256(file.fileno()) == self._sha256
        require(is_intact, f"a rebuilt wheel does not have the SHA-256 {self._sha256}")

    def _compress_members(self, path: Path, spool: Spool, progress: Progress | None) -> list[list[Range]]:
        """Return the ranges of `spool` that hold the data of each member."""
        meter = ProgressMeter(progress, sum(member.size for member in self._members))

        def compress_member(member: ZipMember, offset: int) -> list[Range]:
            content = Range(offset, member.size)
            chunks = (
                iter_deflate_chunks(data, content, member.level)
                if member.level
                else (data[chunk.start : chunk.end] for chunk in split_into_chunks(content))
            )
            spooled_chunks = list(map(spool.append, chunks))
            meter.advance(member.size)
            return spooled_chunks

        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            tasks = zip(self._members, self.uncompressed_skeleton.data_offsets, strict=True)
            chunk_lists = map_in_order(lambda task: compress_member(*task), tasks, self._threads)
        meter.advance(0)
        return chunk_lists


def compute_sha256(descriptor: int) -> str:
    digest = hashlib.sha256()
    for chunk in split_into_chunks(Range(0, os.fstat(descriptor).st_size)):
        digest.update(read_at(descriptor, chunk))
    return digest.hexdigest()


def _write_skeleton(path: Path, skeleton: ZipSkeleton) -> None:
    with attach_error_path(path), path.open("xb", buffering=0) as file:
        system.resize(file.fileno(), skeleton.size)
        for position, part in skeleton.parts:
            write_at(file.fileno(), position, part)
