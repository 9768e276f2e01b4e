"""Windows-specific behaviour. These tests run on Windows, or under Wine through `test_under_wine.py`."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import multidiff
from multidiff.runtime.schema import LINK
from tests.builders import SAMPLE, build_fatbin, build_fatbin_entry, read_cubin, read_hsaco, read_tree, write_tree
from tests.forging import disassemble_archive

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="it needs Windows")


@pytest.fixture
def create_archive(tmp_path):
    """Opens an archive of `files` as Linux could have written it. A string value is a symlink's destination."""

    def build_archive(files):
        plain = {f"{index}": b"" if isinstance(data, str) else data for index, data in enumerate(files.values())}
        root = write_tree(tmp_path / "in", plain)
        parts = disassemble_archive(multidiff.encode(sorted(root.iterdir()), tmp_path / "a.mdiff").path)
        for row, (name, data) in zip(parts.tables["files"], files.items(), strict=True):
            parts.strings[row["name"]] = name
            if isinstance(data, str):
                row["type"], row["link"] = LINK, len(parts.strings)
                parts.strings.append(data)
        return multidiff.open(parts.assemble())

    return build_archive


@pytest.mark.parametrize(
    "name",
    [
        "a:b",
        "C:/x",
        "..\\x",
        "d/nul",
        "d/COM1.txt",
        "aux .c",
        "dot.",
        "space /x",
        "what?",
        "bell\a",
        "\udcff",
        "n" * 256,
    ],
    ids=ascii,
)
def test_invalid_windows_name_is_rejected_before_writing(create_archive, tmp_path, name):
    archive = create_archive({"fine": b"1", name: b"2"})
    with pytest.raises(multidiff.OutputError, match="Windows"):
        archive.extract(tmp_path / "out", force=True)
    assert sorted(read_tree(tmp_path)) == ["a.mdiff", "in/0", "in/1"]
    archive.extract_file(tmp_path / "renamed", archive.members[1].name)
    assert (tmp_path / "renamed").read_bytes() == b"2"


@pytest.mark.parametrize("names", [("README", "readme"), ("Lib/a", "lib/b"), ("d/É", "d/é"), ("A", "a/b")], ids=ascii)
def test_names_differing_only_in_case_are_rejected(create_archive, tmp_path, names):
    archive = create_archive({names[0]: b"1", names[1]: b"2"})
    with pytest.raises(multidiff.OutputError, match="are the same file name on Windows"):
        archive.extract(tmp_path / "out", force=True)
    assert read_tree(tmp_path / "out") == {}
    archive.extract(tmp_path / "out", names=names[1])
    assert read_tree(tmp_path / "out") == {names[1]: b"2"}


def test_short_name_alias_does_not_overwrite_file(create_archive, tmp_path):
    import ctypes

    short_path = ctypes.create_unicode_buffer(300)
    write_tree(tmp_path / "probe", {"a rather long name.txt": b""})
    ctypes.windll.kernel32.GetShortPathNameW(
        str(tmp_path / "probe/a rather long name.txt"), short_path, len(short_path)
    )
    archive = create_archive({"a rather long name.txt": b"1", os.path.basename(short_path.value): b"2"})
    with pytest.raises(multidiff.OutputError, match="are the same file name in"):
        archive.extract(tmp_path / "out", force=True)
    assert read_tree(tmp_path / "out") == {"a rather long name.txt": b"1"}


def test_symlinks_are_extracted_as_copies(create_archive, tmp_path):
    links = {"lib/k.so": "k.so.1", "lib64": "lib", "lib/up": "..", "outside": "../../secret", "drive": "C:/Windows"}
    archive = create_archive({"lib/k.so.1": b"code", **links})
    with pytest.warns(RuntimeWarning, match="is skipped") as caught:
        archive.extract(tmp_path / "out")
    assert sorted(str(warning.message).partition(":")[0] for warning in caught) == ["drive", "lib/up", "outside"]
    assert read_tree(tmp_path / "out") == dict.fromkeys(
        ["lib/k.so.1", "lib/k.so", "lib64/k.so.1", "lib64/k.so"], b"code"
    )


def test_only_read_only_attribute_is_preserved(tmp_path):
    root = write_tree(tmp_path / "in", {"fixed": b"1", "free": b"2", "tool.exe": b"3"})
    (root / "fixed").chmod(stat.S_IREAD)
    path = multidiff.encode(root, tmp_path / "a.mdiff").path
    assert disassemble_archive(path).tables["files"]["mode"].tolist() == [0o755, 0o444, 0o644, 0o755]
    with multidiff.open(path) as archive:
        for _ in range(2):
            archive.extract(tmp_path / "out", force=True)
    assert [os.access(tmp_path / "out/in" / name, os.W_OK) for name in ("fixed", "free")] == [False, True]
    assert os.listdir(tmp_path / "out") == ["in"]


def test_path_can_exceed_260_characters(create_archive, tmp_path):
    name = "/".join(["folder" * 10] * 6)
    create_archive({name: b"deep"}).extract(tmp_path / "out")
    with open(f"\\\\?\\{tmp_path / 'out' / name}", "rb") as file:
        assert file.read() == b"deep"


def test_every_command_runs(cli, tmp_path):
    library = build_fatbin(build_fatbin_entry(80, read_cubin(80)), build_fatbin_entry(90, read_cubin(90)))
    write_tree(
        tmp_path,
        {"a.fatbin": library, "b.fatbin": library, "k.so": (SAMPLE / "cpu/x86-64-v2/libkernels.so").read_bytes()},
    )
    cli("encode", "*.fatbin", "-o", "old.mdiff")
    cli("encode", "*.fatbin", "k.so", "--base", "old.mdiff", "-o", "update.mdiff")
    cli("verify", "update.mdiff", "--base", "old.mdiff")
    cli("encode", "k.so", "-o", "other.mdiff")
    cli("merge", "old.mdiff", "other.mdiff", "-o", "all.mdiff")
    assert b"sm_90" in cli("list", "all.mdiff").stdout and b"sm_90" in cli("inspect", "*.fatbin").stdout
    cli("extract", "all.mdiff", "--arch", "sm_90", "-C", "out")
    cli("thin", "--in-place", "--arch", "sm_90", "?.fatbin")
    thinned = (tmp_path / "b.fatbin").read_bytes()
    assert thinned == (tmp_path / "out/a.fatbin").read_bytes() and len(thinned) < len(library)
    assert "exists already" in cli("extract", "all.mdiff", "-C", "out", status=1).stderr
    assert not list(tmp_path.rglob(".multidiff-*"))


def test_cache_repairs_files_and_clear_keeps_leased_entries(cli, private_cache, sample_archive):
    def request_path_in_subprocess(arch):
        script = "import multidiff, sys; print(multidiff.open(sys.argv[1]).path('kernels-' + sys.argv[2] + '.hsaco'))"
        return Path(subprocess.check_output([sys.executable, "-c", script, sample_archive, arch], text=True).strip())

    unleased_path = request_path_in_subprocess("gfx942")
    with multidiff.open(sample_archive) as archive:
        leased_path = archive.path("kernels-gfx90a.hsaco")
        leased_path.write_bytes(b"altered")
        assert archive.path("kernels-gfx90a.hsaco").read_bytes() == read_hsaco("gfx90a")
    unleased_path.chmod(stat.S_IREAD)
    assert json.loads(cli("cache", "--json").stdout)["files"]["items"] == 2
    cli("cache", "--clear")
    assert leased_path.exists() and not unleased_path.exists()


def test_closed_pipe_exits_without_message(cli, sample_archive):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    assert not cli("extract", sample_archive, "kernels-gfx90a.hsaco", "-c", stdout=write_descriptor, status=141).stderr


def test_archive_left_open_prints_nothing_at_exit(sample_archive):
    script = "import multidiff, sys; archive = multidiff.open(sys.argv[1]); archive.read('kernels-gfx90a.hsaco')"
    assert subprocess.run([sys.executable, "-c", script, sample_archive], capture_output=True, check=True).stderr == b""
