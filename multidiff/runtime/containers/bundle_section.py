"""Clang offload bundles in their section form: an object file with one section for each entry."""

from ..formats.elf import Section
from ..targets.names import parse_offload_target
from . import bundle
from .model import Container, ContainerKind, ContainerMetadata, Entry, detect_suffix
from .parts import Part, Payloads

NAME_PREFIX = bundle.MAGIC.decode()
ALIGNMENT = 1


def parse_section(data: memoryview, section: Section) -> Container | None:
    target = parse_offload_target(section.name.removeprefix(NAME_PREFIX))
    entry = Entry(0, section.size, section.size, target, detect_suffix(data[section.offset :][: section.size]))
    return (
        Container(ContainerKind.BUNDLE_SECTION, section.offset, section.size, section.size, [entry]) if target else None
    )


def rebuild(metadata: ContainerMetadata, payloads: Payloads, strong: bool) -> list[Part]:
    return [payloads[0].data] if 0 in payloads else []
