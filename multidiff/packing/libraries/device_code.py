"""Reads the device code in containers as a vendor's runtime would see it, without any vendor compression."""

import hashlib
from collections.abc import Iterator
from typing import TypeAlias

from multidiff.runtime.containers import bundle, compressed_bundle, fatbin
from multidiff.runtime.containers.compression import extract_slot_code
from multidiff.runtime.containers.model import Container, ContainerKind
from multidiff.runtime.errors import Malformed
from multidiff.runtime.ranges import Bytes

Fingerprint: TypeAlias = tuple[tuple[str | None, bytes], ...]
"""The target and the SHA-256 of each entry of a container."""


def get_code_size(container: Container) -> int:
    return sum(entry.size for entry in container.entries)


def parse_container(data: memoryview) -> Container:
    """Parse the fatbin or bundle at the start of `data`. Raises Malformed."""
    for module in (fatbin, bundle, compressed_bundle):
        if data[: len(module.MAGIC)] == module.MAGIC:
            container: Container = module.parse(data, 0)
            return container
    raise Malformed(f"a container begins with the unknown magic {bytes(data[:4]).hex()}")


def read_entries(container: Container, file_data: memoryview) -> Iterator[Bytes]:
    """Yield the code of each entry. An entry that cannot be decompressed is yielded as it is stored."""
    data = file_data[container.offset : container.byte_range.end]
    if container.kind == ContainerKind.COMPRESSED_BUNDLE:
        data = memoryview(compressed_bundle.decompress_inner_bundle(data))
    for slot in container.slots:
        stored = data[slot.byte_range.start : slot.byte_range.end]
        try:
            yield from extract_slot_code(slot, stored)
        except Malformed:
            yield from [stored] * len(slot.entry_indexes)


def compute_fingerprint(container: Container, file_data: memoryview) -> Fingerprint:
    digests = (hashlib.sha256(code).digest() for code in read_entries(container, file_data))
    return tuple(zip((entry.target for entry in container.entries), digests, strict=True))


def compute_rebuilt_fingerprint(rebuilt: memoryview) -> Fingerprint:
    """The loader returns no bytes for a container that has no entries."""
    return compute_fingerprint(parse_container(rebuilt), rebuilt) if len(rebuilt) else ()
