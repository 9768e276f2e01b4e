"""A library with an added DT_NEEDED entry finds that dependency, and resolves all others as before."""

import re

import pytest

from multidiff.packing.editing.dependencies import add_dependency
from multidiff.packing.editing.loader_relinker import compact_for_loader
from multidiff.packing.libraries.undo_writer import build_undo_record
from multidiff.runtime import packed
from multidiff.runtime.errors import Malformed
from multidiff.runtime.formats import elf
from multidiff.runtime.hosts.edits import Extent
from multidiff.runtime.hosts.elf.relinking import NewSegment
from multidiff.runtime.hosts.registry import parse_linked_file
from multidiff.runtime.ranges import Range
from tests.hosts import ALL_TARGETS, BUNDLE, FATBIN, KINDS, START, select_code


def copy_with_dependency(path, directory):
    """Return a copy of `path` that needs libstore.so from `directory`, and check its undo record."""
    data, output = memoryview(path.read_bytes()), path.with_name("dependent.so")
    with path.open("rb") as original, output.open("wb") as written:
        source = Extent(original.fileno(), Range(0, len(data)))
        file = parse_linked_file(data)
        relinker = compact_for_loader(file, source, {}, 1, add_dependency(file.image, "libstore.so", directory))
        relinker.add_segments([NewSegment(elf.PF_R, [])], 8)
        record = build_undo_record(data, [], relinker)
        relinker.add_unloaded_section(packed.UNDO_SECTION, record)
        relinker.finish().apply(written.fileno())
    edited = output.read_bytes()
    packed_file = packed.PackedFile(len(edited), Range(0, 0), record)
    parts = packed_file.read_host_parts(lambda span: edited[span.start : span.end], [Range(0, len(data))])
    assert b"".join(part for _, part in parts) == data
    return output


def read_search_paths(tool, path):
    return re.findall(r"\((RPATH|RUNPATH)\).*\[(.*)\]", tool("readelf", "-dW", path))


@pytest.mark.parametrize("kind", ["ld", "ld-no-init", "gold", "lld", "lld-relr-no-init", "arm-ld"])
def test_the_dependency_is_loaded_also_after_strip_and_patchelf(hosts, tmp_path, kind):
    hosts.build(tmp_path / "more.libs" / "libstore.so", [BUNDLE], kind)
    path = copy_with_dependency(hosts.build(tmp_path / "package" / "host.so", [FATBIN], kind), "../more.libs")
    for variant in [path, *hosts.iter_edited_copies(path, "$ORIGIN/../more.libs")]:
        assert hosts.get_registered_code(variant) == select_code(ALL_TARGETS, [BUNDLE, FATBIN]), variant.name


@pytest.mark.parametrize(
    ("options", "directory", "expected"),
    [
        ("", ".", [("RPATH", "$ORIGIN")]),
        ("-Wl,-rpath,/a:/b,--disable-new-dtags", "../x", [("RPATH", "/a:/b:$ORIGIN/../x")]),
        ("-Wl,-rpath,/a,--enable-new-dtags", "x/", [("RUNPATH", "/a:$ORIGIN/x")]),
        ("-Wl,-rpath,$ORIGIN/x:/a,--enable-new-dtags", "x", [("RUNPATH", "$ORIGIN/x:/a")]),
    ],
)
@pytest.mark.parametrize("kind", ["ld", "lld"])
def test_the_search_path_keeps_its_kind_and_order(hosts, tool, tmp_path, kind, options, directory, expected):
    (tmp_path / "host.c").write_text(START % "")
    original = hosts.compile("x86_64", "host.c", tmp_path / "host.so", *KINDS[kind][1].split(), *options.split())
    path = copy_with_dependency(original, directory)
    assert read_search_paths(tool, path) == expected
    assert re.findall(r"NEEDED.*\[(.*)\]", tool("readelf", "-dW", path))[-1] == "libstore.so"
    with pytest.raises(Malformed, match="search path"):
        copy_with_dependency(original, "a:b")
