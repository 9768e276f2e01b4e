"""Extraction stays inside its directory, and no failure leaves a partial file or damages an existing one."""

import os
import random
import resource
import signal
import stat
import subprocess
import sys

import pytest
import zstandard

import multidiff
from multidiff.encoding import pipeline
from multidiff.encoding.scan import foreign
from multidiff.runtime import limits
from tests import builders
from tests.builders import FIXTURES, read_tree, write_tree
from tests.forging import disassemble_archive

NOISE = random.Random(0).randbytes(200_000)


def test_modes_symlinks_and_empty_entries_round_trip(tmp_path):
    root = write_tree(
        tmp_path / "in", {"d/run": b"#!", "d/empty": b"", "up": "../outside", "loop": "loop", "alias": "d"}
    )
    (root / "vacant").mkdir()
    modes = {"d/run": 0o4755, "d/empty": 0o400, "d": 0o550, "vacant": 0o700}
    for name, mode in modes.items():
        (root / name).chmod(mode)
    with multidiff.open(multidiff.encode(root, tmp_path / "k.mdiff").path) as archive:
        archive.extract(tmp_path / "out")
        assert archive.read("in/alias/run") == b"#!"
        with pytest.raises(multidiff.SelectionError, match="which is not stored"):
            archive.read("in/up")
    assert read_tree(tmp_path / "out/in") == read_tree(root)
    assert {name: stat.S_IMODE((tmp_path / "out/in" / name).stat().st_mode) for name in modes} == (
        modes | {"d/run": 0o755}
    )


def test_symlink_input_is_followed(tmp_path):
    write_tree(tmp_path, {"real/libk.so.1": b"code", "libk.so": "real/libk.so.1"})
    with multidiff.open(multidiff.encode(tmp_path / "libk.so", tmp_path / "k.mdiff").path) as archive:
        assert [(member.name, member.link, member.size) for member in archive.members] == [("libk.so", None, 4)]


def test_names_are_relative_to_common_parent(tmp_path, monkeypatch):
    write_tree(tmp_path, {"build/gfx90a/k.o": b"1", "build/gfx942/k.o": b"2"})
    monkeypatch.chdir(tmp_path / "build/gfx90a")
    summary = multidiff.encode(["./k.o", "../gfx942/k.o"])
    assert str(summary.path) == "k.mdiff"
    assert [member.name for member in multidiff.open(summary.path.read_bytes()).members] == ["gfx90a/k.o", "gfx942/k.o"]


def test_output_can_be_inside_input_directory(tmp_path):
    root = write_tree(tmp_path / "in", {"a": b"text"})
    first_archive = multidiff.encode(root, root / "self.mdiff").path.read_bytes()
    assert multidiff.encode(root, root / "self.mdiff", force=True).path.read_bytes() == first_archive
    assert sorted(os.listdir(root)) == ["a", "self.mdiff"]


@pytest.fixture
def forge_archive(tmp_path):
    """Opens an archive of a symlink and a file, with the file's name replaced by the given one."""
    root = write_tree(tmp_path / "in", {"d/1-link": str(tmp_path / "outside"), "d/2-file": b"payload"})
    (tmp_path / "outside").mkdir()
    data = multidiff.encode(root / "d", tmp_path / "k.mdiff").path.read_bytes()

    def replace_name(name):
        parts = disassemble_archive(data)
        parts.strings[parts.strings.index("d/2-file")] = name
        parts.tables["files"]["mode"][-1] = 0o6777
        return multidiff.open(parts.assemble())

    return replace_name


@pytest.mark.parametrize(
    "name", ["../outside/x", "d/../../outside/x", "{}/outside/x", "d/1-link/x", "d/1-link", "", "."]
)
def test_forged_name_cannot_escape_output_directory(forge_archive, tmp_path, name):
    with pytest.raises(multidiff.DamagedArchiveError):
        forge_archive(name.format(tmp_path)).extract(tmp_path / "out", force=True)
    assert not os.listdir(tmp_path / "outside")


def test_forged_mode_cannot_set_setuid_or_setgid(forge_archive, tmp_path):
    forge_archive("d/x").extract(tmp_path / "out")
    assert stat.S_IMODE((tmp_path / "out/d/x").stat().st_mode) & ~0o077 == 0o700


def test_existing_symlinks_are_not_written_through(encoded, tmp_path):
    archive = encoded({"d/file": b"new", "top": b"new"})
    write_tree(tmp_path, {"outside/top": b"old", "out/d": "../outside", "out/top": "../outside/top"})
    with pytest.raises(multidiff.OutputError, match="is a symlink pointing outside"):
        archive.extract(tmp_path / "out", force=True)
    archive.extract(tmp_path / "out", names="top", force=True)
    assert read_tree(tmp_path / "outside") == {"top": b"old"}


def test_symlink_within_output_directory_is_followed(encoded, tmp_path):
    write_tree(tmp_path / "out", {"usr/lib/other": b"", "lib": "usr/lib"})
    encoded({"lib/file": b"new"}).extract(tmp_path / "out")
    assert (tmp_path / "out/usr/lib/file").read_bytes() == b"new"


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))


def test_write_error_preserves_existing_files(cli, tmp_path):
    write_tree(tmp_path, {"big": NOISE})
    cli("encode", "big")
    original_tree = read_tree(tmp_path)
    outputs = {"encode big -f": "big.mdiff", "extract big.mdiff -f": "big", "extract big.mdiff -o copy": "copy"}
    for arguments, output in outputs.items():
        assert f" {output}: File too large" in cli(*arguments.split(), status=1, preexec_fn=limit_file_size).stderr
        assert sorted(os.listdir(tmp_path)) == sorted(original_tree) and read_tree(tmp_path) == original_tree


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize("arguments", ["encode big -f", "extract big.mdiff -f"])
def test_signal_preserves_existing_files(tmp_path, signal_number, arguments):
    multidiff.encode(write_tree(tmp_path, {"big": NOISE}) / "big", tmp_path / "big.mdiff")
    (tmp_path / "big").write_bytes(NOISE[::-1])
    original_tree = read_tree(tmp_path)
    script = f"""
import contextlib, os, signal, time, multidiff.runtime.cli.console as console
for signal_number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(signal_number, signal.SIG_DFL)
send_signal = lambda *_: os.kill(os.getpid(), {int(signal_number)}) or time.sleep(0.5)
console.Console.track_progress = lambda _: contextlib.nullcontext(send_signal)
import multidiff.__main__"""
    process = subprocess.run([sys.executable, "-c", script, *arguments.split()], cwd=tmp_path, capture_output=True)
    assert process.returncode in (128 + signal_number, -signal.SIGKILL) and b"Traceback" not in process.stderr
    assert {
        name: data for name, data in read_tree(tmp_path).items() if not name.startswith(".multidiff-")
    } == original_tree
    assert signal_number == signal.SIGKILL or sorted(os.listdir(tmp_path)) == sorted(original_tree)


@pytest.mark.parametrize("stage", ["split_into_blobs", "plan_blocks", "build_index"])
@pytest.mark.parametrize("contents", [NOISE[::-1], NOISE[:1000], NOISE + b"more"], ids=["rewritten", "cut", "grown"])
def test_input_modified_during_encoding_is_rejected(tmp_path, monkeypatch, stage, contents):
    path = write_tree(tmp_path, {"input": NOISE}) / "input"
    os.utime(path, (0, 0))
    original = getattr(pipeline, stage)
    monkeypatch.setattr(pipeline, stage, lambda *arguments: path.write_bytes(contents) and original(*arguments))
    with pytest.raises(multidiff.InputError, match="input: changed while it was being read"):
        multidiff.encode(path, tmp_path / "k.mdiff")
    assert os.listdir(tmp_path) == ["input"]


@pytest.mark.parametrize("worker", ["import os; os.abort()", "import time; time.sleep(600)", "print('nonsense')"])
def test_lief_crash_or_timeout_loses_no_data(encoded, monkeypatch, worker):
    monkeypatch.setattr(foreign, "WORKER_COMMAND", (sys.executable, "-c", worker))
    monkeypatch.setattr(foreign, "LIEF_TIMEOUT_SECONDS", 0.3)
    data = (FIXTURES / "other/mach-o.o").read_bytes() + NOISE
    archive = encoded({"k.o": data})
    assert archive.read() == data and list(archive.members[0].codecs) == ["bytes"]


def test_member_count_over_limit_is_rejected(encoded, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MEMBERS", 3)
    with pytest.raises(multidiff.InputError, match=r"k\.hipfb: more than 3 members"):
        encoded({"k.hipfb": builders.build_hip_bundle({"gfx900": b"a", "gfx906": b"b", "gfx908": b"c"})})


@pytest.mark.skipif(os.name == "nt", reason="Windows would write out the terabyte of zeros")
def test_file_over_size_limit_is_rejected(cli, tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(limits.MAX_FILE_SIZE + 1)
    assert "sparse: exceeds the limit" in cli("encode", "sparse", status=1).stderr


@pytest.mark.parametrize("claimed_size", [1000, 60_000_000, 3 << 30])
def test_decompression_bomb_is_stored_compressed(cli, tmp_path, claimed_size):
    compressor = zstandard.ZstdCompressor(1).compressobj()
    frame_start = compressor.compress(bytes(1 << 20)) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    # Each RLE block expands to 128 KiB of zeros, for a total of 25 GB.
    oversized_frame = frame_start + ((1 << 20) | 2).to_bytes(4, "little") * 200_000
    data = builders.build_fatbin(
        builders.build_fatbin_entry(80, b"", flags=builders.ZSTD, stored=oversized_frame, claimed_size=claimed_size)
    )
    write_tree(tmp_path, {"bomb": data})

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20, 1500 << 20))

    assert (
        "--repack could not decompress it" in cli("encode", "bomb", "--repack", "-T1", preexec_fn=limit_memory).stderr
    )
    assert cli("extract", "bomb.mdiff", "-c", "-T1").stdout == data
    assert (
        "does not decompress"
        in cli("extract", "bomb.mdiff", "--members", "-T1", status=1, preexec_fn=limit_memory).stderr
    )
