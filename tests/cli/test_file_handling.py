"""Tests the file handling that users of tar and xz expect: modes, special files, locales, deep paths and holes."""

import os
import resource
import signal
import stat
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import multidiff
from multidiff.runtime.errors import Malformed
from multidiff.runtime.files.names import check_names
from multidiff.runtime.ranges import split_at_holes
from tests import builders
from tests.builders import read_tree, write_tree
from tests.forging import disassemble_archive

BUNDLE = builders.build_hip_bundle({"gfx90a": b"first", "gfx942": b"second"})


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def umask():
    previous_mask = os.umask(0o022)
    yield os.umask
    os.umask(previous_mask)


@pytest.fixture
def archive(tmp_path):
    return multidiff.encode(write_tree(tmp_path, {"f": b"payload"}) / "f", tmp_path / "f.mdiff").path


@pytest.mark.parametrize("mask", [0, 0o022, 0o027, 0o077])
def test_extraction_honours_the_umask(tmp_path, umask, mask):
    root = write_tree(tmp_path / "in", {"open": b"1", "shut/run": b"2", "secret": BUNDLE})
    modes = {".": 0o777, "open": 0o666, "shut": 0o555, "shut/run": 0o777, "secret": 0o740}
    for name, mode in modes.items():
        (root / name).chmod(mode)
    with multidiff.open(multidiff.encode(root, tmp_path / "k.mdiff").path) as archive:
        umask(mask)
        archive.extract(tmp_path / "out")
        extracted_file = archive.extract_file(tmp_path / "one", "open")
        (member,) = archive.extract(tmp_path / "code", "gfx90a", members=True)
    assert {name: get_mode(tmp_path / "out/in" / name) for name in modes} == {n: m & ~mask for n, m in modes.items()}
    assert (get_mode(extracted_file.path), get_mode(member.path)) == (0o666 & ~mask, 0o640 & ~mask)


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [("d/f", 0o644, 0o644), ("d/f", 0o600, 0o600), ("d/f", 0o750, 0o640), ("d", 0o700, 0o600), ("d", 0o754, 0o640)],
)
def test_archive_mode_follows_most_restrictive_input(tmp_path, umask, name, mode, expected):
    root = write_tree(tmp_path / "in", {"d/f": b"1", "public": b"2", "link": "public"})
    (root / name).chmod(mode)
    assert get_mode(multidiff.encode(root, tmp_path / "k.mdiff").path) == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="gives a file to another group")
def test_archive_drops_group_access_if_input_group_differs(tmp_path, umask):
    path = write_tree(tmp_path, {"f": b"1"}) / "f"
    os.chown(path, -1, os.getegid() + 1)
    path.chmod(0o640)
    assert get_mode(multidiff.encode(path, tmp_path / "k.mdiff").path) == 0o600


@pytest.mark.parametrize("force", [[], ["-f"]])
def test_symlink_to_stdout_is_followed(cli, archive, tmp_path, force):
    write_tree(tmp_path, {"stdout": "/proc/self/fd/1"})
    assert cli("extract", archive, "-o", "stdout", *force).stdout == b"payload"
    with (tmp_path / "log").open("wb", buffering=0) as log:
        log.write(b"before ")
        cli("extract", archive, "-o", "stdout", *force, stdout=log)
        assert "stdout: exists and is not a regular" in cli("encode", "f", "-fo", "stdout", stdout=log, status=1).stderr
        log.write(b" after")
    assert (tmp_path / "log").read_bytes() == b"before payload after" and (tmp_path / "stdout").is_symlink()


def test_symlink_to_fifo_is_not_replaced(archive, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    link = write_tree(tmp_path, {"link": "pipe"}) / "link"
    with open(os.open(link, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe, multidiff.open(archive) as opened:
        opened.extract_file(link, force=True)
        assert pipe.read() == b"payload"
    with pytest.raises(multidiff.OutputError, match="link: exists and is not a regular file"):
        multidiff.encode(tmp_path / "f", link, force=True)
    assert link.is_symlink() and link.is_fifo()


@pytest.fixture(params=["ISO-8859-1", "ASCII"])
def other_locale(request, tmp_path, tool):
    if request.param == "ASCII":
        return os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    (tmp_path / "locales").mkdir()
    tool("localedef", "-i", "en_US", "-f", request.param, tmp_path / "locales/other")
    return os.environ | {"LC_ALL": "other", "LOCPATH": str(tmp_path / "locales"), "PYTHONUTF8": "0"}


def test_names_keep_their_bytes_in_any_locale(cli, tmp_path, other_locale):
    files = {"café/核.bin": b"1", os.fsdecode(b"caf\xe9"): b"2", "lien-é": "café/核.bin"}
    write_tree(tmp_path / "é", files)
    cli("encode", "é", "-o", "theirs.mdiff", env=other_locale)
    primary = multidiff.encode(tmp_path / "é", tmp_path / "ours.mdiff").path
    assert (tmp_path / "theirs.mdiff").read_bytes() == primary.read_bytes()
    cli("extract", primary, "-C", "out", env=other_locale)
    assert read_tree(tmp_path / "out/é") == files
    assert cli("extract", primary, "核.bin", "-c", env=other_locale).stdout == b"1"
    assert b"\\u6838" in cli("list", primary, env=other_locale).stdout


@pytest.mark.parametrize("closed", [(0,), (1,), (2,), (0, 1, 2)])
def test_commands_run_with_closed_standard_streams(cli, archive, tmp_path, closed):
    options = {"preexec_fn": lambda: [os.close(descriptor) for descriptor in closed]}
    cli("extract", archive, "-v", "-C", "out", **options)
    assert read_tree(tmp_path / "out") == {"f": b"payload"}
    assert not cli("verify", "absent", status=1, **options).stdout
    process = cli("extract", archive, "-c", status=int(1 in closed), **options)
    assert ("stdout: Bad file descriptor" in process.stderr) == (closed == (1,))


def test_help_with_closed_stdout_reports_error(cli):
    assert cli("--help", status=1, preexec_fn=lambda: os.close(1)).stderr == "multidiff: stdout: Bad file descriptor\n"


def test_stderr_write_error_is_ignored(archive):
    read_end, write_end = os.pipe()
    os.close(read_end)
    assert subprocess.run([sys.executable, "-m", "multidiff", "verify", archive], stderr=write_end).returncode == 0


def test_sighup_stays_ignored_under_nohup(archive):
    script = "import os, multidiff.cli.main as m, sys; m.main(sys.argv[1:]); os.kill(os.getpid(), 1); print('alive')"
    ignore = lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)  # noqa: E731
    assert subprocess.check_output([sys.executable, "-c", script, "verify", archive], preexec_fn=ignore) == b"alive\n"


def test_lstat_count_is_linear_in_directory_depth(tmp_path, monkeypatch):
    depth, lstat_calls, lstat = 300, [], os.lstat
    write_tree(tmp_path / "in", {"d/" * depth + "f": b"x", **{"d/" * n + "link": "f" for n in range(depth)}})
    with multidiff.open(multidiff.encode(tmp_path / "in", tmp_path / "k.mdiff").path) as archive:
        monkeypatch.setattr(os, "lstat", lambda *path, **options: lstat_calls.append(path) or lstat(*path, **options))
        for _ in range(2):
            archive.extract(tmp_path / "out", force=True)
    assert depth < len(lstat_calls) < 10 * depth
    assert (tmp_path / "out/in" / ("d/" * depth + "f")).read_bytes() == b"x"


def test_path_with_million_components_is_validated_in_linear_time(cli, archive, tmp_path):
    parts = disassemble_archive(archive)
    parts.strings[parts.strings.index("f")] = "d/" * 1_000_000 + "f"
    archive.write_bytes(parts.assemble())
    # A linear algorithm takes under a second here, and a quadratic one hours.
    options = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_CPU, (60, 60))}
    cli("verify", archive, **options)
    assert cli("extract", archive, "f", "-c", **options).stdout == b"payload"
    assert "File name too long" in cli("extract", archive, status=1, **options).stderr


NAMES = st.lists(st.lists(st.sampled_from(["a", "a.", "a0", "b", "", ".", ".."]), min_size=1, max_size=3).map("/".join))


@given(NAMES.map(lambda names: names[:3]), NAMES.map(lambda names: names[:2]))
def test_check_names_accepts_exactly_valid_trees(files, directories):
    names = files + directories
    is_tree = all(names.count(file) == 1 and not any(name.startswith(f"{file}/") for name in names) for file in files)
    if is_tree and not any({"", ".", ".."} & set(name.split("/")) for name in names):
        check_names(files, directories)
    else:
        with pytest.raises(Malformed):
            check_names(files, directories)


def test_a_child_forked_during_a_first_import_can_read(archive, tmp_path):
    script = """
import multidiff, os, signal, sys, threading, time
def stall(event, arguments):
    if event == "exec" and threading.current_thread() is reader:
        is_importing.set()
        time.sleep(0.002)
read = lambda: multidiff.open(sys.argv[1]).path().read_bytes()
reader, is_importing = threading.Thread(target=read), threading.Event()
sys.addaudithook(stall)
reader.start()
is_importing.wait()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(read() != b"payload")
sys.exit(os.waitpid(child, 0)[1])"""
    environment = os.environ | {"MULTIDIFF_CACHE_DIR": str(tmp_path / "cache")}
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", script, archive], env=environment).returncode == 0


def test_long_zero_runs_are_extracted_as_holes(cli, tmp_path):
    data = b"head" + bytes(3 << 20) + b"middle" + bytes(3 << 20)
    write_tree(tmp_path / "in", {"plain": data, "bundle": builders.build_hip_bundle({"gfx90a": data})})
    with multidiff.open(multidiff.encode(tmp_path / "in", tmp_path / "k.mdiff", effort="fast").path) as archive:
        written = archive.extract(tmp_path / "out") + archive.extract(tmp_path / "code", members=True)
    assert read_tree(tmp_path / "out/in") == read_tree(tmp_path / "in") and written[-1].path.read_bytes() == data
    with (tmp_path / "appended").open("ab") as file:
        for _ in range(2):
            cli("extract", "k.mdiff", "plain", "-c", stdout=file)
    assert (tmp_path / "appended").read_bytes() == data * 2
    assert max((tmp_path / "appended").stat().st_blocks * 512, *(file.allocated for file in written)) < 1 << 20


@given(st.lists(st.sampled_from([b"x", b"\0", bytes(20_000), bytes(1 << 15)])).map(b"".join), st.integers(0, 1 << 16))
def test_sparse_write_skips_only_zeros(data, position):
    file = bytearray(position + len(data))
    for offset, part in split_at_holes(data, position):
        file[offset : offset + len(part)] = part
    assert file[position:] == data
