"""Tests the sizes that `inspect` reports, its recommendation, and its gates on size and devices."""

import bz2
import dataclasses
import gzip
import io
import json
import random
import tarfile
import zipfile

import pytest

import multidiff
import multidiff.inspection.files
from multidiff.packages import compression
from tests import builders
from tests.builders import FIXTURES, PTX, SAMPLE, build_fatbin, build_fatbin_entry, read_cubin, read_hsaco, write_tree
from tests.hosts import FATBIN, START


def build_library(*fatbins):
    return builders.build_elf(
        [(".text", 1, 6, random.Random(0).randbytes(3000)), (".nv_fatbin", 1, 2, b"".join(fatbins))]
    )


def write_wheel(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, data in files.items():
            file.writestr(name, data)
    return path


BOTH = build_fatbin(build_fatbin_entry(80, read_cubin(80)), build_fatbin_entry(90, read_cubin(90)))
ONLY_SM_90 = build_fatbin(build_fatbin_entry(90, b"only 90!"))
FILES = {
    "pkg/libbig.so": build_library(BOTH, *[ONLY_SM_90] * 50),
    "pkg/libold.so": build_library(build_fatbin(build_fatbin_entry(80, read_cubin(80)))),
    "pkg/k_gfx942.co": read_hsaco("gfx942"),
    "pkg/__init__.py": b"import ctypes\n",
}


def test_files_are_split_into_host_and_device_bytes(cli, tmp_path):
    path = write_wheel(tmp_path / "pkg.whl", FILES)
    report = json.loads(cli("inspect", "pkg.whl", "--json").stdout)
    targets = {
        "sm_80": len(builders.pad_bytes(read_cubin(80), 8)),
        "sm_90": len(builders.pad_bytes(read_cubin(90), 8)) + 50 * 8,
    }
    size, device = len(FILES["pkg/libbig.so"]), sum(targets.values())
    with zipfile.ZipFile(path) as file:
        zipped = file.getinfo("pkg/libbig.so").compress_size
    assert report["largest"][0] == {
        **{"name": "pkg.whl/pkg/libbig.so", "size": size, "zipped": zipped},
        **{"host": size - device, "device": device, "targets": targets},
        **{"code_and_data": size - device, "symbols": 0, "debug": 0, "movable": 0},
        **{"symbols_zipped": 0, "debug_zipped": 0, "movable_zipped": 0, "load_time_code": [], "is_packed": False},
        "staying": [{"size": len(BOTH) + 50 * len(ONLY_SM_90), "reason": "it is not a linked library or program"}],
    }
    assert [item["size"] for item in report["largest"]] == sorted(map(len, FILES.values()), reverse=True)
    assert report["zipped"] == path.stat().st_size
    assert [(gap["count"], gap["lacks"]) for gap in report["gaps"]] == [(50, ["sm_80"]), (1, ["sm_90"])]
    text = cli("inspect", "pkg.whl").stdout.decode()
    assert len(text.splitlines()) < 30 and f"{size - device:,}" in text and "zipped" in text


def test_movable_and_unmovable_sizes_match_pack(cli, hosts, tmp_path):
    source = " ".join(f"FATBIN(unit{n})" for n in range(10)) + 'CONTAINER(unit10, ".rodata", 8)'
    source += START % "print_container(unit0); print_container(unit1); print_container(unit10)"
    path, payload_size = hosts.build(tmp_path / "libk.so", [BOTH] * 11, source=source), len(BOTH) - 16 - 2 * 64
    (file,) = multidiff.inspect(path).largest
    assert (file.device, file.movable) == (11 * payload_size, 8 * payload_size)
    assert [code.size for code in file.staying] == [2 * len(BOTH), len(BOTH)]
    (outcome,) = multidiff.pack(path, tmp_path / "packed", effort="fast").libraries
    assert set(outcome.staying) == set(file.staying)
    text = cli("inspect", path).stdout.decode()
    assert f"{8 * payload_size:,}" in text and all(item.reason in text for item in file.staying)


def test_symbol_and_debug_sizes_match_strip(tool, tmp_path):
    whole = FIXTURES / "debug/gcc-dwarf5.so"
    for name, option in (("without-debug", "--strip-debug"), ("bare", "--strip-all")):
        tool("strip", option, whole, "-o", tmp_path / name)
    tool("ar", "rc", tmp_path / "two.a", whole, tmp_path / "without-debug")
    paths = [whole, *(tmp_path / name for name in ("without-debug", "bare", "two.a"))]
    whole, without_debug, stripped, both = (multidiff.inspect(path).largest[0] for path in paths)
    assert whole.code_and_data + whole.symbols + whole.debug == whole.host == whole.size
    assert whole.debug == pytest.approx(whole.size - without_debug.size, rel=0.1) and not without_debug.debug
    assert without_debug.symbols == pytest.approx(without_debug.size - stripped.size, abs=160) and not stripped.symbols
    assert (both.debug, both.symbols) == (whole.debug, whole.symbols + without_debug.symbols)


@pytest.mark.parametrize("options", [[], ["-v"]])
def test_tables_fit_120_columns_and_name_each_wheel_once(cli, tmp_path, options):
    many = build_fatbin(
        *(build_fatbin_entry(sm, b"code" * sm) for sm in (50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 120))
    )
    files = {**FILES, f"{'deep/' * 40}libmany.so": build_library(many, BOTH)}
    names = [write_wheel(tmp_path / f"{name}-1.0-cp311-cp311-manylinux_2_28_x86_64.whl", files).name for name in "ab"]
    for inputs in (names[:1], names):
        text = cli("inspect", *inputs, *options).stdout.decode()
        assert max(map(len, text.splitlines())) <= 120 and "pkg/libbig.so" in text
        assert [text.count(name) for name in inputs] == [len(inputs) - 1] * len(inputs)


def test_zipped_size_of_directory_matches_its_wheel(tmp_path, monkeypatch):
    files = {f"pkg/{name}": data for name, data in builders.read_tree(SAMPLE).items()}
    files["pkg/all"] = b"".join(files.values()) * 4
    wheel_size = write_wheel(tmp_path / "pkg.whl", files).stat().st_size
    directory = write_tree(tmp_path, files) / "pkg"
    monkeypatch.setattr(compression, "_MAX_SAMPLED_SIZE", len(files["pkg/all"]))
    estimated, measured = multidiff.inspect(directory), multidiff.inspect(directory, max_size="1GB")
    assert estimated.zipped_is_estimate and estimated.zipped == pytest.approx(wheel_size, rel=0.15)
    assert not measured.zipped_is_estimate and measured.zipped == pytest.approx(wheel_size, rel=0.005)


def test_max_size_caps_each_wheel(cli, tmp_path):
    size = write_wheel(tmp_path / "a.whl", FILES).stat().st_size
    write_wheel(tmp_path / "b.whl", {"small": b"small"})
    cli("inspect", "a.whl", "b.whl", "--max-size", str(size))
    process = cli("inspect", "a.whl", "b.whl", "--max-size", str(size - 1), "--json", "-q", status=1)
    assert "a.whl is" in process.stderr and "1 B over the limit" in process.stderr and "libbig.so" in process.stderr
    assert [(gate["subject"], gate["met"]) for gate in json.loads(process.stdout)["gates"]] == [
        ("a.whl", False),
        ("b.whl", True),
    ]
    assert "is not a size" in cli("inspect", "a.whl", "--max-size", "big", status=2).stderr


@pytest.mark.parametrize(
    ("devices", "failures"),
    [
        ("8.0;sm_89,gfx942", []),
        ("9.0", ["no code for 9.0 in pkg/libold.so"]),
        ("7.5 8.6", ["no code for 7.5; the targets are gfx942, sm_80, sm_90"]),
        ("8.0+PTX", ["no code for 8.0+PTX as PTX; the targets are gfx942, sm_80, sm_90"]),
    ],
)
def test_require_checks_every_library_of_the_same_vendor(tmp_path, devices, failures):
    stub = build_fatbin(
        build_fatbin_entry(75, builders.build_elf([(".nv.info", 0x70000000, 0, bytes(8))], machine=190))
    )
    directory = write_tree(tmp_path, FILES | {"pkg/libstub.so": build_library(stub)}) / "pkg"
    assert list(multidiff.inspect(directory, require=devices).failures) == failures


def test_require_sets_the_exit_status(cli, tmp_path):
    write_tree(tmp_path, {"lib.so": build_library(build_fatbin(build_fatbin_entry(80, b"ptx", PTX)))})
    cli("inspect", "lib.so", "--require", "12.0")
    assert "--require: no code for 7.5" in cli("inspect", "lib.so", "--require", "7.5", status=1).stderr


def test_archive_is_reported_as_its_files(tmp_path):
    directory = write_tree(tmp_path, FILES) / "pkg"
    path = multidiff.encode(directory, tmp_path / "k.mdiff", effort="fast").path
    files, archive = multidiff.inspect(directory), multidiff.inspect(path, require="9.0")
    assert (archive.targets, archive.size, archive.zipped) == (files.targets, files.size, path.stat().st_size)
    unknown = dict.fromkeys(["zipped", "code_and_data", "symbols", "debug", "movable"])
    unknown |= dict.fromkeys(["symbols_zipped", "debug_zipped", "movable_zipped"])
    assert list(archive.largest) == [
        dataclasses.replace(item, name=f"k.mdiff/{item.name}", staying=(), **unknown) for item in files.largest
    ]
    assert archive.failures == ("no code for 9.0 in k.mdiff/pkg/libold.so",) and not archive.closed_archives
    (shipped,) = multidiff.inspect(write_wheel(tmp_path / "k.whl", {"k.mdiff": path.read_bytes()})).largest
    assert set(shipped.targets) == {"gfx942", "sm_80", "sm_90"} and 0 < shipped.host < shipped.device


def test_unopened_archives_are_listed(cli, tmp_path):
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as file:
        file.add(SAMPLE / "cpu", "cpu")
    closed = {"a.lz4": b"\x04\x22\x4d\x18" + bytes(9), "b.tgz": gzip.compress(b"b"), "c.bz2": bz2.compress(b"c", 1)}
    closed |= {"d.deb": b"!<arch>\ndebian-binary   " + bytes(60), "e.rpm": b"\xed\xab\xee\xdb" + bytes(92)}
    write_tree(tmp_path / "in", closed | {"notes": b"ustar BZh9"})
    write_wheel(tmp_path / "in/f.whl", {"inner.tar": tar.getvalue()})
    multidiff.encode(SAMPLE / "cpu", tmp_path / "in/g.mdiff", effort="fast")
    names = [f"in/{name}" for name in closed]
    assert multidiff.inspect(tmp_path / "in").closed_archives == (*names, "in/f.whl/inner.tar")
    assert multidiff.encode(tmp_path / "in", tmp_path / "all.mdiff").closed_archives == (
        *names,
        "in/f.whl/inner.tar",
        "in/g.mdiff",
    )
    assert "not opened (extract them to inspect their code): a.lz4" in cli("inspect", "in/a.lz4").stderr


def test_packed_library_reports_stored_size_by_target(cli, hosts, tmp_path):
    original = hosts.build(tmp_path / "build/libk.so", [BOTH] * 24)
    (tmp_path / "lib").mkdir()
    multidiff.pack(original, tmp_path / "lib/libk.so.1", effort="fast")
    (tmp_path / "lib/libk.so").symlink_to("libk.so.1")
    inspection = multidiff.inspect(tmp_path / "lib", require="8.6;7.5")
    (file,) = inspection.largest
    assert file.size == (tmp_path / "lib/libk.so.1").stat().st_size and set(file.targets) == {"sm_80", "sm_90"}
    assert file.is_packed and inspection.recommendation is None
    assert "already packed: 1 file" in cli("inspect", "lib").stdout.decode()
    assert 0 < file.device < len(BOTH) and [gate.met for gate in inspection.gates] == [True, False]


def test_empty_input_name_is_rejected(cli):
    assert "an input's name is empty" in cli("inspect", "", "--max-size", "1MB", status=1).stderr


def test_damaged_wheel_or_archive_is_an_error(cli, sample_archive, tmp_path):
    write_tree(tmp_path, {"empty.whl": b"", "page.whl": b"<html>", "cut.mdiff": sample_archive.read_bytes()[:-5000]})
    for name, cause in {
        "empty.whl": "not a valid wheel",
        "page.whl": "not a valid wheel",
        "cut.mdiff": "damaged",
    }.items():
        stderr = cli("inspect", name, "--max-size", "1GB", status=1).stderr
        assert stderr.startswith(f"multidiff: {name}: ") and cause in stderr


PTX_ONLY = {
    "pkg/libptx.so": build_library(
        build_fatbin(build_fatbin_entry(80, read_cubin(80)), build_fatbin_entry(80, b"ptx", PTX))
    )
}


@pytest.mark.parametrize(
    ("other_files", "device", "is_met", "reason"),
    [
        ({}, "90-real", False, "no machine code for 90-real: PTX only in pkg"),
        ({}, "9.0", True, "there is code for 9.0: PTX only in pkg"),
        ({}, "86-real", True, "there is code for 86-real"),
        ({}, "90-virtual", True, "there is code for 90-virtual as PTX"),
        (
            {"pkg/libk.so": build_library(BOTH)},
            "90-real",
            False,
            "no machine code for 90-real: PTX only in pkg/libptx.so",
        ),
    ],
)
def test_require_distinguishes_machine_code_from_ptx(tmp_path, other_files, device, is_met, reason):
    (gate,) = multidiff.inspect(write_tree(tmp_path, PTX_ONLY | other_files) / "pkg", require=device).gates
    assert (gate.met, gate.reason) == (is_met, reason)


def test_unopened_archive_is_not_reported_to_lack_code(cli, tmp_path):
    write_tree(tmp_path, {"k.gz": gzip.compress(FILES["pkg/libbig.so"])})
    process = cli("inspect", "k.gz", "--require", "9.0", status=1)
    assert "no code for 9.0 outside k.gz (not opened)" in process.stderr and b"1 archive not opened" in process.stdout


def test_list_of_inputs_is_reported_together(tmp_path):
    paths = [write_wheel(tmp_path / "a.whl", FILES), write_tree(tmp_path, FILES) / "pkg"]
    inspection = multidiff.inspect(paths)
    assert inspection.packages == ("a.whl", "pkg") and inspection.files == 2 * len(FILES)


def test_unrelated_code_objects_are_not_scanned_and_families_still_are(tmp_path, monkeypatch):
    files = {f"pkg/kernels/unit{index}.cubin": read_cubin(80) for index in range(20)}
    files |= {f"pkg/a_sm_{sm}.cubin": read_cubin(sm) for sm in (80, 86, 90)}
    files |= {f"pkg/b_sm_{sm}.cubin": read_cubin(sm) for sm in (80, 86)}
    scanned, scan_files = [], multidiff.inspection.files.scan_files
    monkeypatch.setattr(
        multidiff.inspection.files,
        "scan_files",
        lambda inputs, *arguments, **options: scanned.extend(inputs) or scan_files(inputs, *arguments, **options),
    )
    for path in (write_wheel(tmp_path / "pkg.whl", files), write_tree(tmp_path, files) / "pkg"):
        scanned.clear()
        inspection = multidiff.inspect(path)
        assert len(scanned) == 5 and [gap.lacks for gap in inspection.gaps] == [("sm_90",)]
        assert {usage.target: usage.members for usage in inspection.targets} == {"sm_80": 22, "sm_86": 2, "sm_90": 1}
        assert inspection.recommendation.action == "encode"


def test_zipped_debug_size_matches_saving_from_strip(cli, tool, tmp_path):
    original = FIXTURES / "debug/gcc-dwarf5.so"
    tool("strip", original, "-o", tmp_path / "stripped")
    paths = [
        write_wheel(tmp_path / f"{path.name}.whl", {"pkg/k.so": path.read_bytes()})
        for path in (original, tmp_path / "stripped")
    ]
    (file,) = multidiff.inspect(paths[0]).largest
    saving = paths[0].stat().st_size - paths[1].stat().st_size
    assert file.symbols_zipped + file.debug_zipped == pytest.approx(saving, rel=0.15) and file.symbols_zipped
    assert cli("inspect", paths[0]).stdout.endswith(b"\n  strip --strip-unneeded pkg/k.so\n")


def test_code_smaller_than_the_loader_is_unmovable_as_in_pack(hosts, tmp_path):
    path = hosts.build(tmp_path / "libk.so", [build_fatbin(build_fatbin_entry(80, read_cubin(80)[:4000]))])
    (file,) = multidiff.inspect(path).largest
    (outcome,) = multidiff.pack(path, tmp_path / "packed").libraries
    assert file.movable == 0 and file.staying == outcome.staying and outcome.reason


def test_recommended_pack_command_quotes_its_inputs(cli, hosts, tmp_path):
    hosts.build(tmp_path / "my lib.so", [FATBIN] * 8)
    assert cli("inspect", "my lib.so").stdout.endswith(b"\n  multidiff pack 'my lib.so' -C packed\n")
