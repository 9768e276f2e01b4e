"""Lays out a cache entry with each payload's worst-case size, and compacts it after compression."""

from typing import Annotated

from multidiff.core.archive import copies
from multidiff.core.cache.entry_layout import get_container_rows, get_row_offset
from multidiff.core.language import I64, U16, U32, Bytes, Ref, Span, Struct, Words, constant, helper, kernel
from multidiff.core.language.primitives import copy, fill, load, store
from multidiff.core.loader.manifest.layout import (
    BUNDLE,
    COMPRESSED_BUNDLE,
    FATBIN,
    OPAQUE,
    ContainerRow,
    EntryRow,
    get_bytes,
    get_entries,
)
from multidiff.core.loader.manifest.selection import EntrySelection, get_selection_flags
from multidiff.core.storage.index import ArchiveIndex
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct, allocate_zeros
from multidiff.core.support.words import store_word
from multidiff.core.system.pages import get_page_size
from multidiff.core.vendor.compressing import get_compression_bound
from multidiff.runtime.containers import bundle, fatbin
from multidiff.runtime.containers.model import Predictor
from multidiff.runtime.schema import NONE

_EMPTY_FATBIN, _EMPTY_BUNDLE = constant(fatbin.EMPTY), constant(bundle.EMPTY)
# A row of a bundle's table has the entry's offset, its size and the size of its ID, which follows the row.
_BUNDLE_ROW_SIZE = 24
# Offsets in the header of a fatbin entry.
_PADDED_SIZE_OFFSET, _COMPRESSED_SIZE_OFFSET = 8, 16
# Offsets in the header of a compressed bundle, which ends with a digest.
_VERSION_OFFSET, _SIZES_OFFSET, _DIGEST_SIZE = 4, 8, 8


class PayloadLayout(Struct):
    """The data that follows one header and is compressed as a unit: a fatbin entry, or a whole bundle."""

    container: int
    """The index of its container in the selection."""
    header: Bytes
    position: int
    size: int
    stored_size: int
    padded_size: int
    predictor: int
    entry: Ref[EntryRow]
    """Null for a bundle."""
    missing_size: Annotated[Words, 1]
    """The number of its bytes that are not decoded yet."""
    digest: int
    """The MD5 prefix that the header of a compressed bundle requires."""
    first_copy: int


class EntryLayout(Struct):
    selection: Ref[EntrySelection]
    payloads: Span[PayloadLayout]
    size: int
    compresses: bool
    failures: Words
    """The failure of each container, or 0."""
    memory: Bytes
    """The cache entry, once it is rebuilt."""


@helper
def get_buffer_size(size: int) -> int:
    return _align_up(get_compression_bound(size), fatbin.ALIGNMENT)


@helper
def _align_up(position: int, alignment: int) -> int:
    return (position + alignment - 1) & -alignment


@helper
def _get_container_start(end: int, container: ContainerRow) -> int:
    """A bundle is page-aligned, because HIP reads its whole first page and the loader remaps it separately."""
    return _align_up(end, fatbin.ALIGNMENT if container.form == FATBIN else get_page_size())


@helper
def _get_container_header(container: ContainerRow) -> Bytes:
    """A bundle's header is part of its payload, so it is empty here."""
    return _EMPTY_FATBIN if container.form == FATBIN else _EMPTY_FATBIN[:0]


@kernel
def compute_layout(selection: EntrySelection, arena: Arena) -> EntryLayout:
    layout, manifest, count = allocate_struct(arena, EntryLayout), selection.manifest, 0
    payloads = allocate_zeros(arena, PayloadLayout, selection.selected_count)
    layout.selection, layout.size = selection, get_row_offset(len(selection.containers))
    layout.failures = allocate_zeros(arena, I64, len(selection.containers))
    for container_index, container in enumerate(selection.containers):
        selected, first = get_selection_flags(selection, container), count
        for index, entry in enumerate(get_entries(manifest, container)):
            if selected[index] and (container.form == FATBIN or count == first):
                payloads[count].container = container_index
                count += 1
            if selected[index]:
                _add_entry(payloads[count - 1], selection, container, entry)
        if count > first:
            layout.size = _get_container_start(layout.size, container) + len(_get_container_header(container))
        for payload in payloads[first:count]:
            if not payload.entry:
                payload.size = payload.padded_size = _lay_out_bundle(
                    selection, container, selected[:0], layout.failures[:0]
                )
            payload.position, payload.stored_size = layout.size + len(payload.header), payload.size
            is_plain = payload.predictor == NONE
            layout.size = payload.position + (payload.padded_size if is_plain else get_buffer_size(payload.size))
            layout.compresses |= not is_plain
    layout.payloads = payloads[:count]
    return layout


@helper
def get_single_container_size(layout: EntryLayout) -> int:
    """Return the size of the only container. It is at least 1, because HIP reads even an empty bundle's first page."""
    return max(layout.size - _get_container_start(get_row_offset(1), layout.selection.containers[0]), 1)


@helper
def _add_entry(payload: PayloadLayout, selection: EntrySelection, container: ContainerRow, entry: EntryRow) -> None:
    if container.form in (FATBIN, OPAQUE):
        payload.entry, payload.header = entry, get_bytes(selection.manifest, entry.header)
        payload.size, payload.padded_size, payload.predictor = entry.size, entry.padded_size, entry.predictor
    elif container.form == BUNDLE:
        payload.predictor = NONE
    else:
        # The code for a second GPU mostly repeats the first's, beyond the window of the faster match finder.
        payload.predictor = Predictor.ZSTD_3_DISTANT if payload.missing_size[0] else Predictor.ZSTD_3
        payload.header = get_bytes(selection.manifest, container.header)
    payload.missing_size[0] += entry.size


@helper
def _lay_out_bundle(selection: EntrySelection, container: ContainerRow, table: Bytes, starts: Words) -> int:
    """Return the bundle's size. Unless `table` is empty, write it and store each entry's offset in `starts`."""
    entries, selected = get_entries(selection.manifest, container), get_selection_flags(selection, container)
    row, end, count = len(_EMPTY_BUNDLE), len(_EMPTY_BUNDLE), 0
    for index, entry in enumerate(entries):
        if selected[index] or not entry.size:
            end, count = end + _BUNDLE_ROW_SIZE + entry.header.count, count + 1
    if table:
        copy(_EMPTY_BUNDLE, table)
        store_word(table, row - 8, count)
    for index, entry in enumerate(entries):
        if selected[index] or not entry.size:
            start = _align_up(end, container.alignment)
            if table:
                starts[index] = start
                for field_index, word in enumerate((start, entry.size, entry.header.count)):
                    store_word(table, row + 8 * field_index, word)
                copy(get_bytes(selection.manifest, entry.header), table[row + _BUNDLE_ROW_SIZE :])
            row, end = row + _BUNDLE_ROW_SIZE + entry.header.count, start + entry.size
    return end


@kernel
def plan_copies(layout: EntryLayout, memory: Bytes, index: ArchiveIndex, copy_plan: copies.CopyPlan) -> None:
    """Plan the copies into `memory`, which has `layout.size` zeros, and write the bundles' tables there."""
    selection = layout.selection
    for payload in layout.payloads:
        payload.first_copy = copy_plan.count
        if payload.entry:
            copies.plan_blob(copy_plan, index, payload.entry.blob, payload.size, payload.position)
            continue
        container = selection.containers[payload.container]
        selected = get_selection_flags(selection, container)
        starts: Words = allocate_span(copy_plan.arena, I64, container.entry_count)
        _lay_out_bundle(selection, container, memory[payload.position :], starts)
        for entry_index, entry in enumerate(get_entries(selection.manifest, container)):
            if selected[entry_index]:
                copies.plan_blob(copy_plan, index, entry.blob, entry.size, payload.position + starts[entry_index])


@kernel
def compact_entry(layout: EntryLayout, memory: Bytes) -> int:
    """Write the headers and the rows, omitting the containers that failed. Returns the size of the cache entry."""
    rows = get_container_rows(memory, len(layout.selection.containers))
    end = get_row_offset(len(rows))
    for payload in layout.payloads:
        container, row = layout.selection.containers[payload.container], rows[payload.container]
        if layout.failures[payload.container]:
            continue
        if not row.size:
            row.start = _get_container_start(end, container)
            fill(memory[end : row.start], 0)
            end = _append_bytes(memory, row.start, _get_container_header(container))
        header, end = memory[end : end + len(payload.header)], _append_bytes(memory, end, payload.header)
        if end != payload.position:
            copy(memory[payload.position : payload.position + payload.stored_size], memory[end:])
        if payload.predictor != NONE:
            _write_sizes(header, payload, container.form)
        fill(memory[end + payload.stored_size : end + payload.padded_size], 0)
        end += payload.padded_size
        row.size = end - row.start
        if container.form == FATBIN:
            store_word(memory, row.start + len(_EMPTY_FATBIN) - 8, row.size - len(_EMPTY_FATBIN))
    return end


@helper
def _append_bytes(memory: Bytes, position: int, data: Bytes) -> int:
    copy(data, memory[position:])
    return position + len(data)


@helper
def _write_sizes(header: Bytes, payload: PayloadLayout, form: int) -> None:
    if form != COMPRESSED_BUNDLE:
        payload.padded_size = _align_up(payload.stored_size, fatbin.ALIGNMENT)
        store_word(header, _PADDED_SIZE_OFFSET, payload.padded_size)
        store(U32, header, _COMPRESSED_SIZE_OFFSET, payload.stored_size)
        return
    payload.padded_size = payload.stored_size
    total_size, version = len(header) + payload.stored_size, load(U16, header, _VERSION_OFFSET)
    if version == 1:
        store(U32, header, _SIZES_OFFSET, payload.size)
    elif version == 2:
        store_word(header, _SIZES_OFFSET, total_size | payload.size << 32)
    else:
        store_word(header, _SIZES_OFFSET, total_size)
        store_word(header, _SIZES_OFFSET + 8, payload.size)
    store_word(header, len(header) - _DIGEST_SIZE, payload.digest)
