"""Decompresses vendor-compressed code into the spool, and finds the recipe that recompresses it exactly."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from multidiff.encoding.scan.file_scan import ScannedFile
from multidiff.encoding.scan.inputs import InputFile
from multidiff.encoding.scan.recipes import RecipeKey, compute_recipe_key, find_recipe
from multidiff.runtime.containers import compressed_bundle
from multidiff.runtime.containers.compression import decompress
from multidiff.runtime.containers.model import Compression, Container, ContainerKind, Predictor
from multidiff.runtime.errors import Malformed
from multidiff.runtime.files.spool import Spool
from multidiff.runtime.hosts.growth import find_growable_offsets
from multidiff.runtime.hosts.remaining_containers import add_remaining_containers
from multidiff.runtime.parallel import Progress, ProgressMeter, map_in_order
from multidiff.runtime.ranges import Range


class CompressedPayload(NamedTuple):
    """A compressed entry, or the body of a compressed bundle."""

    file: InputFile
    byte_range: Range
    compression: Compression
    size: int
    needs_recipe: bool


class DecompressedPayload(NamedTuple):
    content: Range
    recipe: Range | None
    """`content` and `recipe` are ranges of the spool."""
    is_slow: bool


DecompressedPayloads = Mapping[tuple[str, int], DecompressedPayload]
"""Keyed by the file's name and the offset of the compressed bytes in that file."""


def list_compressed_payloads(files: Sequence[ScannedFile], repack: bool) -> list[CompressedPayload]:
    """List the compressed payloads of `files`. With `repack`, one whose container can change size needs no recipe."""
    payloads = []
    for file in files:
        growable_offsets = _find_growable_containers(file) if repack and file.containers else set()
        for container in file.containers:
            payloads += _list_container_payloads(file.input, container, container.offset not in growable_offsets)
    return payloads


def _find_growable_containers(file: ScannedFile) -> set[int]:
    data = file.input.map()
    return find_growable_offsets(data, add_remaining_containers(data, file.containers))


def locate_bundle_body(file: InputFile, container: Container) -> tuple[Range, Compression]:
    """Return the range and the compression of a compressed bundle's body."""
    header_range = Range(container.offset, min(container.size, compressed_bundle.MAX_HEADER_SIZE))
    header = compressed_bundle.read_header(file.read(header_range))
    return Range(container.offset + header.size, container.size - header.size), header.compression


def _list_container_payloads(file: InputFile, container: Container, needs_recipe: bool) -> list[CompressedPayload]:
    if container.kind == ContainerKind.COMPRESSED_BUNDLE:
        return (
            [CompressedPayload(file, *locate_bundle_body(file, container), container.inner_size, needs_recipe)]
            if container.entries
            else []
        )
    return [
        CompressedPayload(
            file,
            Range(container.offset + slot.byte_range.start, slot.byte_range.size),
            slot.compression,
            slot.size,
            needs_recipe,
        )
        for slot in container.slots
        if slot.compression
    ]


def decompress_payloads(
    compressed: Sequence[CompressedPayload],
    may_be_slow: bool,
    recipes: Mapping[RecipeKey, Range],
    spool: Spool,
    threads: int,
    progress: Progress | None,
) -> DecompressedPayloads:
    """Decompress each distinct payload once. Omit those that are invalid or have no recipe that saves space.

    `recipes` holds known recipes that are already in the spool.
    """
    digests = map_in_order(
        lambda payload: hashlib.sha256(payload.file.read(payload.byte_range)).digest(), compressed, threads
    )
    keys = [
        (digest, payload.compression, payload.size, payload.needs_recipe)
        for digest, payload in zip(digests, compressed, strict=True)
    ]
    # Schedule the largest payloads first, so that no thread is left with a long job at the end.
    distinct_payloads = dict(sorted(zip(keys, compressed, strict=True), key=lambda pair: -pair[1].size))
    meter = ProgressMeter(progress, sum(payload.size for payload in distinct_payloads.values()))
    results = map_in_order(
        lambda payload: _decompress_payload(payload, may_be_slow, recipes, spool, meter),
        distinct_payloads.values(),
        threads,
    )
    by_key = dict(zip(distinct_payloads, results, strict=True))
    return {
        (payload.file.name, payload.byte_range.start): decompressed
        for key, payload in zip(keys, compressed, strict=True)
        if (decompressed := by_key[key])
    }


def _decompress_payload(
    compressed: CompressedPayload,
    may_be_slow: bool,
    recipes: Mapping[RecipeKey, Range],
    spool: Spool,
    meter: ProgressMeter,
) -> DecompressedPayload | None:
    reported_size = 0

    def report_progress(completed_size: int) -> None:
        nonlocal reported_size
        meter.advance(completed_size - reported_size)
        reported_size = completed_size

    stored = compressed.file.read(compressed.byte_range)
    try:
        content = decompress(compressed.compression, stored, compressed.size)
    except Malformed:
        content = None
    recipe = None
    if content and compressed.needs_recipe:
        known_recipe = recipes.get(compute_recipe_key(stored, compressed.size)) if recipes else None
        recipe = (
            spool.read(known_recipe)
            if known_recipe
            else find_recipe(compressed.compression, stored, content, may_be_slow, report_progress)
        )
    report_progress(compressed.size)
    if content and recipe:
        return DecompressedPayload(spool.append(content), spool.append(recipe), recipe[0] == Predictor.ZSTD_19)
    return DecompressedPayload(spool.append(content), None, False) if content and not compressed.needs_recipe else None
