"""Finds the containers in a file."""

from collections.abc import Iterable, Iterator
from types import ModuleType

from multidiff.encoding.scan import bare_code, embedded
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.runtime.containers import (
    bundle,
    bundle_section,
    compressed_bundle,
    fatbin,
    kpack,
    offload_binary,
    universal,
)
from multidiff.runtime.containers.model import Container, ContainerKind, Pinning
from multidiff.runtime.errors import Malformed
from multidiff.runtime.formats import ar, elf
from multidiff.runtime.ranges import find_zeros_end

_SECTION_PARSERS = (bundle, compressed_bundle, fatbin, offload_binary)
_WHOLE_FILE_PARSERS = (kpack, universal)
# PE truncates section names to eight characters.
_DEVICE_SECTIONS = (
    *(".hip_fatbin", ".hip_fat"),
    *(".nv_fatbin", ".nv_fatb", "__nv_fatbin", "__nv_relfatbin", "__nv_rel"),
    ".llvm.offloading",
)


def find_containers(data: memoryview, foreign_reader: ForeignReader) -> list[Container]:
    """Return the containers in a file, sorted by offset and without overlaps."""
    if parser := _select_parser(data, _WHOLE_FILE_PARSERS):
        try:
            return [parser.parse(data, 0)]
        except Malformed:
            return []
    containers: list[Container] = []
    for image in ar.list_object_ranges(data):
        for container in sorted(_find_in_image(data[image.start : image.end], foreign_reader), key=lambda c: c.offset):
            relocated = container._replace(offset=image.start + container.offset, image=image.start)
            if not containers or containers[-1].byte_range.end <= relocated.offset:
                containers.append(relocated)
    return containers


def _select_parser(data: memoryview, parsers: Iterable[ModuleType]) -> ModuleType | None:
    return next((parser for parser in parsers if data[: len(parser.MAGIC)] == parser.MAGIC), None)


def _find_in_image(data: memoryview, foreign_reader: ForeignReader) -> Iterator[Container]:
    image = elf.parse(data) or foreign_reader.parse(data)
    if not image:
        yield from _parse_consecutive(data, 0)[0]
        return
    embedded_containers: list[Container] = []
    for section in (section for section in image.sections if section.size):
        end = section.offset + section.size
        if section.name in _DEVICE_SECTIONS:
            containers, stop_offset = _parse_consecutive(data[:end], section.offset)
            yield from (_pin_if_loaded(container, section) for container in containers)
            embedded_containers += embedded.find_embedded_containers(data[:end], stop_offset)
        elif section.name.startswith(bundle_section.NAME_PREFIX):
            yield from filter(None, [bundle_section.parse_section(data, section)])
        elif embedded.may_hold_containers(section):
            embedded_containers += (
                section_containers := list(embedded.find_embedded_containers(data[:end], section.offset))
            )
            yield from bare_code.find_bare_code(data, section, section_containers)
    if embedded_containers:
        yield from embedded.pin_containers(embedded_containers, data)


def _pin_if_loaded(container: Container, section: elf.Section) -> Container:
    """Pin loaded offload binaries: a linked OpenMP program points directly at each entry, without a wrapper."""
    is_loaded = container.kind == ContainerKind.OFFLOAD_BINARIES and section.flags & elf.SHF_ALLOC
    return container._replace(pinned=Pinning.WHOLE) if is_loaded else container


def _parse_consecutive(data: memoryview, position: int) -> tuple[list[Container], int]:
    """Parse consecutive containers from `position`, skipping zero padding. Also return the offset at which parsing
    stopped.
    """
    containers = []
    while parser := _select_parser(data[position:], _SECTION_PARSERS):
        try:
            containers.append(parser.parse(data, position))
            size: int | None = containers[-1].size
        except Malformed:
            # The header may still give the offset of the next container when the body is unsupported.
            size = _read_declared_size(parser, data[position:])
        if not size:
            break
        position = find_zeros_end(data, position + size)
    return containers, position


def _read_declared_size(parser: ModuleType, data: memoryview) -> int | None:
    try:
        return compressed_bundle.read_header(data).total_size if parser is compressed_bundle else None
    except Malformed:
        return None
