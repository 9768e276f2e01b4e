"""The entries that `nvcc --concat` compresses together, in every command."""

import struct

import pytest

import multidiff
from multidiff.runtime.containers import concatenated
from tests.builders import (
    CONCATENATED,
    FIXTURES,
    LZ4,
    ZSTD,
    build_concatenated_entry,
    build_fatbin,
    build_fatbin_entry,
    pad_bytes,
    read_cubin,
    read_tree,
    write_tree,
)
from tests.hosts import parse_printed_containers, select_code

CODE = {sm: pad_bytes(read_cubin(sm), 8) for sm in (80, 86, 90)}
pytestmark = pytest.mark.usefixtures("private_cache")


def list_entry_forms(container):
    """Return the kind of each stored entry, and whether it is compressed."""
    position, entry_forms = 16, []
    while position < 16 + struct.unpack_from("<Q", container, 8)[0]:
        kind, header, size, flags = struct.unpack_from("<H2xIQ24xQ", container, position)
        entry_forms.append((kind, bool(flags & (ZSTD | LZ4))))
        position += header + size
    return entry_forms


def read_code_by_target(archive):
    return {member.target: archive.read(member.name) for member in archive.members if member.container}


@pytest.mark.parametrize(
    ("flags", "level", "options"),
    [(ZSTD, 5, {}), (LZ4, 0, {}), (ZSTD, 19, {}), (ZSTD, 19, {"effort": "fast"}), (ZSTD, 5, {"repack": True})],
    ids=["zstd", "lz4", "slow", "closed", "repacked"],
)
def test_each_cubin_is_a_member_and_thinning_preserves_nvcc_layout(encoded, tmp_path, flags, level, options):
    original = build_fatbin(build_concatenated_entry(CODE, flags, level), build_fatbin_entry(120, read_cubin(120)))
    archive = encoded({"k.fatbin": original}, **options)
    all_code = {f"sm_{sm}": code for sm, code in {**CODE, 120: read_cubin(120)}.items()}
    archive.verify()
    merged = multidiff.merge(tmp_path / "archive0.mdiff", tmp_path / "merged.mdiff", effort="fast").path
    with multidiff.open(merged) as merged_archive:
        assert read_code_by_target(archive) == read_code_by_target(merged_archive) == all_code
        assert "repack" in options or archive.read("k.fatbin") == merged_archive.read("k.fatbin") == original
    archive.extract_file(tmp_path / "whole")
    assert "repack" in options or (tmp_path / "whole").read_bytes() == original
    for gpus, form in [("86", 2), ("80 90", CONCATENATED), ("80 86 90", CONCATENATED)]:
        archive.extract_file(tmp_path / "extracted", arch=gpus, force=True)
        multidiff.thin(tmp_path / "input0/k.fatbin", tmp_path / "thinned", arch=gpus, force=True)
        for thin in (tmp_path / name for name in ("extracted", "thinned")):
            assert list_entry_forms(thin.read_bytes()) == [(form, True)]
            kept_code = read_code_by_target(encoded({"k": thin.read_bytes()}, effort="fast"))
            assert kept_code == {f"sm_{sm}": all_code[f"sm_{sm}"] for sm in gpus.split()}


def test_shared_slot_sets_feature_flag(encoded, tmp_path):
    encoded({"k": build_fatbin(build_concatenated_entry(CODE))}, effort="fast")
    assert struct.unpack_from("<I", (tmp_path / "archive0.mdiff").read_bytes(), 12)[0] >> 30 == 1


def test_fatbinary_output_is_parsed_like_cuobjdump(encoded, tool, tmp_path):
    """The fixture has PTX with options, names, and cubins with descriptors, so its inner headers differ in length."""
    original = FIXTURES / "other/concatenated.fatbin"
    archive = encoded({"k": original.read_bytes()})
    assert archive.targets == ("compute_80", "compute_90", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120")
    assert archive.read("k") == original.read_bytes()

    def dump_entries(path, directory):
        directory.mkdir()
        tool("cuobjdump", "-xelf", "all", "-xptx", "all", path, cwd=directory)
        return {name.partition("sm_")[2]: code for name, code in read_tree(directory).items()}

    all_code = dump_entries(original, tmp_path / "whole")
    for arch, kept_code in {
        "8.0+PTX,9.0,12.0": "80.ptx 80.cubin 90a.cubin 120.cubin",
        "8.6,10.0,12.0": "86.cubin 100.cubin 120.cubin",
    }.items():
        thin = multidiff.thin(original, tmp_path / "thin", arch=arch, force=True).path
        assert dump_entries(thin, tmp_path / arch) == {name: all_code[name] for name in kept_code.split()}


def test_unknown_layout_is_kept_unchanged(encoded, tmp_path):
    unknown_layout = build_concatenated_entry(CODE, gap=bytes(8))
    archive = encoded(
        {
            "k": build_fatbin(
                unknown_layout, build_fatbin_entry(90, read_cubin(90)), build_fatbin_entry(120, read_cubin(120))
            )
        }
    )
    assert archive.path("k", "9.0").read_bytes() == build_fatbin(unknown_layout, build_fatbin_entry(90, read_cubin(90)))


def test_older_archive_with_concatenation_as_one_entry_is_restored(encoded, tmp_path, monkeypatch):
    original = build_fatbin(
        build_concatenated_entry(CODE), build_fatbin_entry(90, read_cubin(90)), build_fatbin_entry(120, read_cubin(120))
    )
    with monkeypatch.context() as patch:
        patch.setattr(concatenated, "KIND", None)
        archive = encoded({"k": original})
    assert "sm_0" in archive.targets and archive.read("k") == original
    archive.extract_file(tmp_path / "thin", arch="9.0")
    assert (tmp_path / "thin").read_bytes() == build_fatbin(
        build_concatenated_entry(CODE), build_fatbin_entry(90, read_cubin(90))
    )


@pytest.mark.parametrize("level", [5, 19])
def test_packed_library_never_registers_uncompressed_concatenation(hosts, tmp_path, level):
    plain = build_fatbin(*(build_fatbin_entry(sm, code) for sm, code in CODE.items()))
    units = [
        build_fatbin(build_concatenated_entry(CODE, level=level)),
        build_fatbin(build_concatenated_entry(CODE, gap=bytes(8))),
        *[plain] * 4,
    ]
    original = hosts.build(tmp_path / "host", units)
    result = multidiff.pack(original, tmp_path / "packed", effort="fast")
    assert result.libraries[0].reason is None
    registered_containers = list(parse_printed_containers(hosts.run(result.path, MULTIDIFF_ARCH="8.6").stdout))
    assert registered_containers[1] == units[1]
    if level == 19:
        assert registered_containers[0] == units[0]
    else:
        assert [kind for kind, _ in list_entry_forms(registered_containers[0])] == [2]
        assert select_code("sm_86", registered_containers[:1]) == select_code("sm_86", [plain])
    multidiff.open(result.path).extract(tmp_path / "out")
    assert read_tree(tmp_path / "out") == read_tree(write_tree(tmp_path / "in", {"host": original.read_bytes()}))
