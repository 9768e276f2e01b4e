"""Finds containers in a file's ordinary data, where no section name identifies them and their users are unknown."""

import bisect
import heapq
import re
from collections.abc import Iterator, Sequence
from types import ModuleType

from multidiff.runtime.containers import bundle, compressed_bundle, fatbin, offload_binary
from multidiff.runtime.containers.model import Container, ContainerKind, Pinning
from multidiff.runtime.errors import Malformed
from multidiff.runtime.formats import elf, pe
from multidiff.runtime.hosts.pe.file import LinkedPe
from multidiff.runtime.ranges import is_zeros

# Each pattern includes the fields after the magic, because programs that handle containers hold the bare magics as
# constants.
_PARSERS_BY_SIGNATURE = {
    re.compile(re.escape(module.MAGIC) + fields): module
    for module, fields in (
        (fatbin, rb"\x01\0\x10\0"),
        (bundle, rb"[^\0]\0{7}"),
        (compressed_bundle, rb"[\x01-\x03]\0[\0\x01]\0"),
        (offload_binary, rb"[\x01\x02]\0\0\0"),
    )
}
# Parsing a match may read the rest of its section, so this limit keeps the time linear on crafted input.
_MAX_FALSE_MATCHES = 64
_TOOL_SECTION_PREFIXES = (".debug", ".llvm", ".gnu.lto")


def may_hold_containers(section: elf.Section) -> bool:
    is_data = section.type == elf.SHT_PROGBITS and not section.flags & (elf.SHF_EXECINSTR | elf.SHF_COMPRESSED)
    return is_data and not section.name.startswith(_TOOL_SECTION_PREFIXES)


def find_embedded_containers(data: memoryview, start: int) -> Iterator[Container]:
    """Yield the valid containers between `start` and the end of `data`."""
    false_match_count = 0
    for match in heapq.merge(
        *(signature.finditer(data, start) for signature in _PARSERS_BY_SIGNATURE), key=re.Match.start
    ):
        if match.start() < start:
            continue
        if container := _try_parse_container(_PARSERS_BY_SIGNATURE[match.re], data, match.start()):
            start = container.byte_range.end
            if any(entry.target for entry in container.entries):
                yield container
        elif (false_match_count := false_match_count + 1) == _MAX_FALSE_MATCHES:
            return


def _try_parse_container(module: ModuleType, data: memoryview, offset: int) -> Container | None:
    try:
        container: Container = module.parse(data, offset)
    except Malformed:
        return None
    if container.kind == ContainerKind.BUNDLE:
        # A bundle has no size field, so nonzero bytes between its entries may belong to other data.
        contents = data[offset:]
        if not all(is_zeros(contents[gap.start : gap.end]) for gap in container.metadata_ranges[1:]):
            return None
    return container


def pin_containers(containers: Sequence[Container], data: memoryview) -> list[Container]:
    """Pin the address of each container. If the file refers to a container's interior, pin all of its bytes."""
    image, windows_image = elf.parse(data), pe.parse(data)
    referenced_offsets = sorted(_iter_referenced_offsets(image)) if image and image.is_elf64_le else []
    referenced_offsets += sorted(LinkedPe(windows_image).list_referenced_offsets()) if windows_image else []

    def choose_pinning(container: Container) -> Pinning:
        next_index = bisect.bisect_right(referenced_offsets, container.offset)
        has_interior_reference = (
            next_index < len(referenced_offsets) and referenced_offsets[next_index] < container.byte_range.end
        )
        # Thinning would compact adjacent offload binaries, but each must keep its own address.
        return (
            Pinning.WHOLE
            if has_interior_reference or container.kind == ContainerKind.OFFLOAD_BINARIES
            else Pinning.START
        )

    return [container._replace(pinned=choose_pinning(container)) for container in containers]


def _iter_referenced_offsets(image: elf.Elf) -> Iterator[int]:
    """Yield the file offsets of symbols, of relocation sites and of relocation targets."""
    addresses: list[int] = []
    for table in image.sections:
        if table.type in (elf.SHT_SYMTAB, elf.SHT_DYNSYM):
            for symbol in image.read_symbols(table):
                if 0 < symbol.section < len(image.sections):
                    section = image.sections[symbol.section]
                    if 0 <= symbol.value - section.address < section.size:
                        yield section.offset + symbol.value - section.address
        elif table.type == elf.SHT_RELA and table.flags & elf.SHF_ALLOC:
            for site, _, named_symbol, addend in image.read_rows(table, elf.RELA_ROW):
                addresses += (site,) if named_symbol else (site, addend)
    loaded_sections = sorted(
        (section_header.address, section_header.size, section_header.offset)
        for section_header in image.sections
        if section_header.flags & elf.SHF_ALLOC and section_header.size
    )
    starts = [start for start, _, _ in loaded_sections]
    for address in addresses if loaded_sections else ():
        start, size, offset = loaded_sections[bisect.bisect_right(starts, address) - 1]
        if 0 <= address - start < size:
            yield offset + address - start
