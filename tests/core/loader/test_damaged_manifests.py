"""Loads files with a damaged manifest: the library must work, or report in one line that its code is missing."""

import os
import re
import subprocess

import numpy as np
import pytest

import multidiff
from multidiff.core.language import get_dtype
from multidiff.core.loader.manifest.layout import (
    DESCRIPTOR_COPY_COUNT,
    ContainerRow,
    EntryRow,
    LibraryDescriptor,
    Manifest,
)
from multidiff.runtime import kernels, packed
from multidiff.runtime.errors import Malformed
from multidiff.runtime.hosts.registry import parse_linked_file
from scripts.fuzzing.manifests import get_manifest_header, repair_checksums
from tests.builders import read_tree, write_tree
from tests.core.loader.units import UNITS
from tests.hosts import extract_code, parse_printed_containers, select_code

DESCRIPTOR_SIZE = get_dtype(LibraryDescriptor).itemsize
DESCRIPTORS_END = DESCRIPTOR_COPY_COUNT * DESCRIPTOR_SIZE
HEADER_END = DESCRIPTORS_END + get_dtype(Manifest).itemsize
EVERY_BYTE = os.environ.get("HYPOTHESIS_PROFILE") == "long"


def find_manifest_section(path):
    return parse_linked_file(memoryview(path.read_bytes())).find_sections(packed.MANIFEST_SECTION)[0]


def sample_offsets(size, count):
    """Return offsets in each word of the descriptors and the manifest's header, and `count` offsets after them."""
    if EVERY_BYTE:
        return range(size)
    return [*range(0, min(size, HEADER_END), 7), *range(HEADER_END, size, size // count | 1)]


def load_damaged(hosts, library, damaged, *offsets):
    """Return whether `library` registers its code with the bytes at `offsets` in `damaged`'s manifest inverted."""
    original, start = damaged.read_bytes(), find_manifest_section(damaged).offset
    data = bytearray(original)
    for offset in offsets:
        data[start + offset] ^= 0xFF
    damaged.write_bytes(data)
    try:
        process = hosts.run(library, MULTIDIFF_ARCH="9.0", MULTIDIFF_CACHE_SIZE=0)
    finally:
        damaged.write_bytes(original)
    registered_code = list(map(extract_code, parse_printed_containers(process.stdout)))
    # A Windows file also keeps all PTX.
    targets = "sm_90 sm_75" if library.suffix == ".dll" else "sm_90"
    assert registered_code == select_code("" if process.stderr else targets, UNITS), offsets
    # The message is one of the stub's constants, so it may be damaged too.
    assert not process.stderr or process.stderr.count(b"\n") <= 1, offsets
    if process.stderr and max(offsets) < HEADER_END:
        name = rb"a packed file" if b"/ld-linux" in original else rb".*" + library.name.encode()
        assert re.fullmatch(rb"multidiff: %s: is damaged, so its GPU code is missing: .*\n" % name, process.stderr)
    return not process.stderr


def pack_copy(original):
    return multidiff.pack(original, original.with_stem("packed"), effort="fast").path


@pytest.mark.parametrize(("kind", "count"), [("ld", 300), ("ld-program", 10), ("arm-ld", 0)])
def test_no_damaged_manifest_byte_crashes_the_process(hosts, tmp_path, kind, count):
    path = pack_copy(hosts.build(tmp_path / "original.so", UNITS, kind))
    for position in (
        sample_offsets(find_manifest_section(path).size, count) if count else (8, DESCRIPTORS_END + 15, HEADER_END)
    ):
        assert load_damaged(hosts, path, path, position) == (position < DESCRIPTORS_END)
    assert not load_damaged(hosts, path, path, 40, DESCRIPTOR_SIZE + 40)


def test_no_damaged_manifest_byte_crashes_a_store_or_its_members(hosts, library, tmp_path):
    original = library.with_name("original.so").read_bytes()
    directory = write_tree(tmp_path / "original", {"a.so": original, "b.so": original})
    result = multidiff.pack(directory, tmp_path / "packed", effort="fast", shared_store=True)
    member, store = result.path / "b.so", result.path / result.added[0]
    for position in sample_offsets(DESCRIPTORS_END, 1):
        assert load_damaged(hosts, member, member, position)
    for position in sample_offsets(find_manifest_section(store).size, 60):
        assert load_damaged(hosts, member, store, position) == (position < DESCRIPTORS_END)


def test_a_damaged_manifest_is_reported_on_windows(windows_hosts, tmp_path):
    path = pack_copy(windows_hosts.build(tmp_path / "original.dll", UNITS))
    tables_size_offset = DESCRIPTORS_END + get_dtype(Manifest).fields["tables"][1] + 8
    assert load_damaged(windows_hosts, path, path, 42)
    assert not load_damaged(windows_hosts, path, path, tables_size_offset + 4)
    with pytest.raises(subprocess.CalledProcessError) as failure:
        load_damaged(windows_hosts, path, path, 42, DESCRIPTOR_SIZE + 42)
    assert failure.value.stderr.count(b"packed.dll: is damaged") == 1


def test_a_windows_file_can_be_warmed(windows_hosts, cli, private_cache, tmp_path):
    cli("cache", "--warm", pack_copy(windows_hosts.build(tmp_path / "original.dll", UNITS)), "--arch", "9.0")
    assert read_tree(tmp_path / "cache/code")


@pytest.mark.parametrize(
    ("table", "kind", "field"),
    [("containers", ContainerRow, name) for name in ("first_entry", "entry_count", "family", "alignment")]
    + [("entries", EntryRow, name) for name in ("blob", "size", "padded_size")],
)
def test_warming_validates_fields_even_with_valid_checksums(library, table, kind, field):
    data, descriptor_offset = bytearray(library.read_bytes()), find_manifest_section(library).offset
    offset, count = get_manifest_header(data, descriptor_offset)[table].item()
    np.frombuffer(data, get_dtype(kind), count, descriptor_offset + DESCRIPTORS_END + offset)[field][0] += 1 << 36
    repair_checksums(data, descriptor_offset)
    with pytest.raises(Malformed, match="manifest: "):
        kernels.find_manifest(data, descriptor_offset)
