"""Selects the entries that a set of GPUs needs, from the tables that `pack` computed for each known GPU."""

from multidiff.core.language import U8, Bytes, Ref, Span, Struct, helper, kernel
from multidiff.core.language.primitives import address_of, span_at
from multidiff.core.loader.gpus import GpuSet, get_gpu_name, select_every_gpu
from multidiff.core.loader.manifest.layout import (
    GPU_NAME_SIZE,
    ContainerRow,
    DeviceRow,
    Manifest,
    get_entries,
    get_rows,
)
from multidiff.core.support.arena import Arena, allocate_struct, allocate_zeros
from multidiff.core.support.text import split_text, starts_with
from multidiff.runtime.schema import NONE


class EntrySelection(Struct):
    manifest: Ref[Manifest]
    first: int
    containers: Span[ContainerRow]
    selected: Bytes
    """A flag for each entry of `containers`. An empty entry, such as a bundle's host entry, is never selected."""
    selected_count: int
    selected_size: int
    total_count: int
    total_size: int


@helper
def get_selection_flags(selection: EntrySelection, container: ContainerRow) -> Bytes:
    start = container.first_entry - selection.containers[0].first_entry
    return selection.selected[start : start + container.entry_count]


@kernel
def select_entries(manifest: Manifest, first: int, count: int, gpus: GpuSet, arena: Arena) -> EntrySelection:
    """`count` must be positive. If a GPU is unknown, `gpus` gets a fallback reason and every entry is selected."""
    selection = allocate_struct(arena, EntrySelection)
    containers = selection.containers = get_rows(manifest, ContainerRow, manifest.containers)[first : first + count]
    entry_count = containers[count - 1].first_entry + containers[count - 1].entry_count - containers[0].first_entry
    selection.manifest, selection.first, selection.selected = manifest, first, allocate_zeros(arena, U8, entry_count)
    for index in range(gpus.count):
        device = _find_device(manifest, get_gpu_name(gpus, index))
        if device == NONE:
            select_every_gpu(gpus, "a GPU is not known")
        else:
            _select_for_device(selection, device)
    for container in containers:
        selected = get_selection_flags(selection, container)
        for index, entry in enumerate(get_entries(manifest, container)):
            selected[index] = entry.size > 0 and (selected[index] != 0 or len(gpus.fallback_reason) > 0)
            selection.selected_count += selected[index]
            selection.selected_size += selected[index] * entry.size
            selection.total_count += entry.size > 0
            selection.total_size += entry.size
    return selection


@helper
def _find_device(manifest: Manifest, name: Bytes) -> int:
    """The manifest lists an AMD GPU with its features only if they change the selection."""
    device_index = NONE
    for spelling in (split_text(name, ":")[0], name):
        for index, device in enumerate(get_rows(manifest, DeviceRow, manifest.devices)):
            if len(spelling) < GPU_NAME_SIZE and starts_with(device.name, spelling) and not device.name[len(spelling)]:
                device_index = index
    return device_index


@helper
def _select_for_device(selection: EntrySelection, device: int) -> None:
    for container in selection.containers:
        selected, size = get_selection_flags(selection, container), (container.entry_count + 7) // 8
        bits = span_at(U8, address_of(selection.manifest) + container.family + device * size, size)
        for index in range(len(selected)):
            selected[index] |= (bits[index >> 3] >> (index & 7)) & 1
