"""Writes the archive that a packed file or a store carries."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from multidiff.core.checks.crc32 import crc32
from multidiff.encoding.pipeline import write_archive
from multidiff.encoding.scan.inputs import InputFile
from multidiff.encoding.tuning import PACKED_FILE_TUNINGS
from multidiff.packing.libraries.preference import choose_gpus, select_entries
from multidiff.packing.settings import Settings
from multidiff.runtime.containers.model import Container
from multidiff.runtime.parallel import split_into_stages

_ARCHIVING_WEIGHT, _CHECKING_WEIGHT = 6, 1


class WrittenArchive(NamedTuple):
    path: Path
    closed_sizes: list[int]
    """For each file, the size of the code that is stored in vendor-compressed form."""
    block_checksums: list[int]
    """The CRC-32 of each block's content."""

    def compute_digest(self) -> bytes:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()


def split_progress(settings: Settings) -> tuple[Settings, Settings]:
    """Return the settings for archiving, and those for writing and checking the packed file."""
    archiving, checking = split_into_stages(settings.progress, _ARCHIVING_WEIGHT, _CHECKING_WEIGHT)
    return settings._replace(progress=archiving), settings._replace(progress=checking)


def archive_containers(
    moved_containers: Sequence[tuple[InputFile, Sequence[Container]]], path: Path, settings: Settings
) -> WrittenArchive:
    """Archive the given containers of each file, with zeros for its other bytes. The files' names must be distinct.

    The index lists files and containers in the given order.
    """
    containers_by_name = {file.name: containers for file, containers in moved_containers}
    files = [file for file, _ in moved_containers]
    gpus = choose_gpus(
        settings.prefer, (container for containers in containers_by_name.values() for container in containers)
    )
    checksums: dict[int, int] = {}
    stored = write_archive(
        files,
        path,
        PACKED_FILE_TUNINGS[settings.effort],
        settings.repack,
        settings.threads,
        settings.progress,
        only=containers_by_name,
        preferred=lambda container: select_entries(gpus, container),
        on_block=lambda block_index, content: checksums.update({block_index: crc32(content)}),
    )
    closed_sizes = [sum(container.vendor_compressed_size for container in file.containers) for file in stored]
    return WrittenArchive(path, closed_sizes, [checksums[block_index] for block_index in range(len(checksums))])
