"""A file whose addresses or offsets would overflow their fields is left unchanged, or is rewritten in another way."""

import struct

import pytest

import multidiff
from multidiff.packing.stubs import trampolines
from multidiff.runtime.errors import Malformed
from multidiff.runtime.formats import elf, pe
from multidiff.runtime.hosts.linked import FIELD_OVERFLOW
from tests.builders import write_tree
from tests.hosts import FATBIN

UNITS = [FATBIN] * 4


def overwrite_field(path, offset, layout, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, offset, value)
    path.write_bytes(data)


def assert_left_unchanged(path):
    result = multidiff.pack(path, path.with_stem("packed"), effort="fast")
    assert result.libraries[0].reason == FIELD_OVERFLOW and result.path.read_bytes() == path.read_bytes()


def test_a_constructor_at_the_highest_address_is_declined(hosts, tmp_path):
    path = hosts.build(tmp_path / "host.so", UNITS)
    entries = elf.parse(memoryview(path.read_bytes())).read_dynamic_entries()
    overwrite_field(path, next(entry for entry in entries if entry.tag == elf.DT_INIT).position + 8, "<q", -8)
    assert_left_unchanged(path)


def test_libraries_too_large_for_a_trampoline_are_self_contained(hosts, tmp_path):
    source = "".join(f"FATBIN(unit{index})" for index in range(4)) + '__asm__(".comm far, 0x90000000, 8");'
    library = hosts.build(tmp_path / "built/host.so", UNITS, "ld", "-mcmodel=large", source=source).read_bytes()
    directory = write_tree(tmp_path / "original", {"a.so": library, "b.so": library})
    result = multidiff.pack(directory, tmp_path / "packed", effort="fast", shared_store=True)
    assert [(outcome.reason, outcome.store) for outcome in result.libraries] == [(None, None)] * 2


def test_an_address_does_not_wrap_around_on_aarch64():
    with pytest.raises(Malformed):
        trampolines.encode_indirect_jump(elf.EM_AARCH64, 5 << 30, 5 << 30, 0)


def test_a_windows_file_whose_last_section_fills_all_addresses_is_thinned_in_place(windows_hosts, tmp_path):
    path = windows_hosts.build(tmp_path / "host.dll", UNITS)
    image = pe.parse(memoryview(path.read_bytes()))
    overwrite_field(path, image.section_table + (len(image.headers) - 1) * pe.SECTION_ROW.size + 8, "<I", 0xFFFFFFF8)
    assert multidiff.thin(path, tmp_path / "thin.dll", arch="9.0").libraries[0].dropped_size
