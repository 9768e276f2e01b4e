"""Computes the edits that a host file needs when its containers shrink or grow."""

from collections import defaultdict
from collections.abc import Sequence

from ..containers.model import ContainerKind
from ..errors import Malformed, require
from ..formats import coff, elf
from ..ranges import align_up
from .edits import Edits, Extent
from .linked import CONTAINER_OVERFLOW, PAGE_SIZE, ContainerMove, LinkedFile, catch_field_overflow
from .registry import parse_linked_file
from .wrappers import find_references, find_section_index

_OUTSIDE_SECTIONS = "a container's offset is outside every section"


def edit_host(data: memoryview, source: Extent, moves: Sequence[ContainerMove]) -> Edits:
    """Return the edits that apply `moves` to the object file `data`, which is stored at `source`."""
    if (host := parse_linked_file(data)) and (relinked := _relink_host(host, source, moves)):
        return relinked
    edits, image = Edits(len(data)), elf.parse(data)
    if not image or not image.is_elf64_le:
        _write_in_place(edits, moves)
        if object_file := coff.parse(data):
            _shrink_coff_sections(edits, object_file, moves)
        return edits
    by_section: dict[int, list[ContainerMove]] = defaultdict(list)
    for move in moves:
        by_section[find_section_index(image.sections, move.old.start) or 0].append(move)
    require(0 not in by_section, _OUTSIDE_SECTIONS)
    headers = image.read_section_headers()
    for section_index, section_moves in sorted(by_section.items()):
        if all(move.fits for move in section_moves):
            _write_in_place(edits, section_moves)
            headers[section_index] = _shrink_section_header(headers[section_index], section_moves[-1])
        else:
            headers[section_index] = _move_section_to_end(edits, headers[section_index], section_moves)
    edits.writes.append((image.section_table, b"".join(elf.SECTION_ROW.pack(*header) for header in headers)))
    return edits


def _relink_host(host: LinkedFile, source: Extent, moves: Sequence[ContainerMove]) -> Edits | None:
    """Return None if the containers fit in their old ranges and the file cannot be made shorter."""
    all_fit = all(move.fits for move in moves)
    if all_fit and (host.find_layout_problem() or host.has_trailer()):
        return None
    are_in_sections = all(find_section_index(host.sections, move.old.start) is not None for move in moves)
    require(are_in_sections, _OUTSIDE_SECTIONS)
    references = dict(zip(moves, find_references(host, [move.old for move in moves]), strict=True))
    try:
        with catch_field_overflow():
            edits = host.compact(source, references).finish()
    except Malformed:
        if all_fit:
            return None
        raise
    return None if all_fit and edits.size > len(host.data) - PAGE_SIZE else edits


def _write_in_place(edits: Edits, moves: Sequence[ContainerMove]) -> None:
    require(all(move.fits for move in moves), CONTAINER_OVERFLOW)
    edits.writes += [(move.old.start, move.contents) for move in moves if move.is_rebuilt]


def _shrink_section_header(header: elf.SectionHeader, last_move: ContainerMove) -> elf.SectionHeader:
    if not _determines_section_size(last_move) or last_move.old.end != header.offset + header.size:
        return header
    return header._replace(
        size=header.size - last_move.old.size + last_move.size,
        name=0 if _removes_section_name(last_move) else header.name,
    )


def _shrink_coff_sections(edits: Edits, object_file: coff.Coff, moves: Sequence[ContainerMove]) -> None:
    by_end = {move.old.end: move for move in moves if _determines_section_size(move)}
    for section_index, section in enumerate(object_file.sections):
        last_move = by_end.get(section.offset + section.size)
        if last_move and last_move.old.size <= section.size:
            edits.writes.append(
                object_file.build_resize_patch(section_index, section.size - last_move.old.size + last_move.size)
            )
            if _removes_section_name(last_move):
                edits.writes.append(object_file.build_name_removal_patch(section_index))


def _determines_section_size(move: ContainerMove) -> bool:
    """Return whether tools read this kind of container up to the end of its section."""
    return move.kind in (ContainerKind.OFFLOAD_BINARIES, ContainerKind.BUNDLE_SECTION)


def _removes_section_name(move: ContainerMove) -> bool:
    """Return whether the section must lose its name: tools list bundle sections by name, even empty ones."""
    return move.kind == ContainerKind.BUNDLE_SECTION and not move.size


def _move_section_to_end(edits: Edits, header: elf.SectionHeader, moves: Sequence[ContainerMove]) -> elf.SectionHeader:
    """Only a section's last container may grow in an object file, so that every reference remains valid."""
    require(all(move.fits for move in moves[:-1]), CONTAINER_OVERFLOW)
    start = align_up(edits.size, min(max(header.alignment, 1), PAGE_SIZE))
    for move in moves:
        edits.size = start + move.old.start - header.offset
        edits.append(move.contents)
    edits.size += header.offset + header.size - moves[-1].old.end
    return header._replace(offset=start, size=edits.size - start)
