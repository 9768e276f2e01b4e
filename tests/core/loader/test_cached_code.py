"""The cache of rebuilt code, and how processes share it."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from multidiff.core.cache.entry_layout import CachedContainerRow, CacheEntryHeader
from multidiff.core.language import get_dtype
from tests.builders import ROOT, write_tree
from tests.core.loader.units import UNITS, list_cache_entries, write_corrupt_copy
from tests.hosts import X86, extract_code, parse_printed_containers, select_code

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")


def test_later_loads_hit_the_cache_without_reading_the_archive(hosts, load, library, cache, tmp_path):
    load()
    (entry,) = list_cache_entries(cache)
    assert [path.stat().st_mode & 0o777 for path in (cache, entry.parent, entry)] == [0o700, 0o700, 0o600]
    corrupt_library = write_corrupt_copy(library, ".multidiff", tmp_path)
    assert hosts.get_registered_code(corrupt_library, MULTIDIFF_ARCH="sm_90", MULTIDIFF_CACHE_DIR=cache) == select_code(
        "sm_90", UNITS
    )


def overwrite_preserving_times(path):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(5000)
        file.write(b"wrong")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def alias_two_rows(path):
    data = bytearray(path.read_bytes())
    starts = np.frombuffer(data, get_dtype(CachedContainerRow), 2, get_dtype(CacheEntryHeader).itemsize)["start"]
    starts[1] = starts[0]
    path.write_bytes(data)


def replace_with_fifo(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    "corrupt",
    [
        overwrite_preserving_times,
        alias_two_rows,
        replace_with_fifo,
        lambda path: os.truncate(path, 100),
        lambda path: path.with_suffix(".receipt").write_bytes(bytes(80)),
        lambda path: path.with_suffix(".receipt").unlink(),
    ],
)
def test_a_damaged_cache_is_repaired(load, cache, corrupt):
    for _ in range(2):
        load()
    (entry,) = list_cache_entries(cache)
    original = entry.read_bytes()
    corrupt(entry)
    load()
    assert entry.read_bytes() == original


def test_the_loader_uses_the_default_cache_directory(load, tmp_path):
    load(MULTIDIFF_CACHE_DIR=None, XDG_CACHE_HOME=tmp_path / "a" / "b")
    load(MULTIDIFF_CACHE_DIR=None, XDG_CACHE_HOME="relative", HOME=tmp_path)
    assert list_cache_entries(tmp_path / "a/b/multidiff") and list_cache_entries(tmp_path / ".cache/multidiff")


@pytest.mark.parametrize(
    "grant_access",
    [
        lambda entry: entry.parent.chmod(0o777),
        lambda entry: entry.parent.parent.chmod(0o1777),
        lambda entry: entry.parent.parent.parent.chmod(0o777),
        lambda entry: entry.chmod(0o666),
        pytest.param(lambda entry: os.chown(entry.parent, -1, 1) or entry.parent.chmod(0o770), marks=needs_root),
        pytest.param(lambda entry: os.chown(entry, 1234, -1), marks=needs_root),
        pytest.param(lambda entry: os.chown(entry.parent.parent, 1234, -1), marks=needs_root),
    ],
)
def test_a_cache_that_another_user_can_write_is_not_read(hosts, load, library, cache, tmp_path, grant_access):
    load()
    grant_access(*list_cache_entries(cache))
    process = hosts.run(
        write_corrupt_copy(library, ".multidiff", tmp_path), MULTIDIFF_ARCH="9.0", MULTIDIFF_CACHE_DIR=cache
    )
    assert b"is damaged" in process.stderr


def test_debug_output_names_the_mode_of_a_world_writable_cache_and_the_remedy(hosts, library, cache):
    cache.mkdir()
    cache.chmod(0o777)
    process = hosts.run(library, MULTIDIFF_ARCH="9.0", MULTIDIFF_CACHE_DIR=cache, MULTIDIFF_DEBUG=1)
    assert b"mode 0777" in process.stderr and b"chmod go-w" in process.stderr


def test_the_cache_command_clears_what_the_loader_wrote(cli, load, cache, monkeypatch):
    load()
    monkeypatch.setenv("MULTIDIFF_CACHE_DIR", str(cache))
    assert "removed 1 item" in cli("cache", "--clear").stderr
    assert not list(cache.glob("code/*"))


def test_the_least_recently_used_entry_is_evicted(load, cache):
    load("sm_80", "8.0")
    (first,) = list_cache_entries(cache)
    load()
    (second,) = set(list_cache_entries(cache)) - {first}
    for entry in (first, second):
        os.utime(entry.with_suffix(".receipt"), (0, 1000 + (entry == second)))
    load("sm_80", "8.0")
    unrelated_file = write_tree(cache, {"code/notes": bytes(1 << 20)}) / "code/notes"
    limit = first.stat().st_size + second.stat().st_size + 20_000
    load("gfx906", "gfx906", MULTIDIFF_CACHE_SIZE=f"{limit / 1024:.2f}KiB")
    assert first.exists() and not second.exists() and unrelated_file.exists() and len(list_cache_entries(cache)) == 3


def test_without_a_usable_cache_the_code_is_rebuilt_in_memory(load, cache, tmp_path):
    load(fault="full")
    load(MULTIDIFF_CACHE_SIZE=0)
    assert not list(cache.glob("code/*"))
    load(MULTIDIFF_CACHE_DIR=write_tree(tmp_path, {"file": b""}) / "file" / "cache")
    load(MULTIDIFF_CACHE_DIR=None, XDG_CACHE_HOME=None, HOME=None)


def test_exceeding_the_configured_limit_is_reported_once(hosts, load, library, cache):
    process = hosts.run(library, MULTIDIFF_ARCH="all", MULTIDIFF_CACHE_DIR=cache, MULTIDIFF_CACHE_SIZE="1.5 kB")
    assert b"do not fit MULTIDIFF_CACHE_SIZE" in process.stderr and process.stderr.count(b"\n") == 1
    load(MULTIDIFF_CACHE_SIZE="1.5 kB")
    assert not list_cache_entries(cache)


def test_the_cache_fills_without_file_locks(load, cache):
    load(fault="no-locks")
    (entry,) = list_cache_entries(cache)
    inode = entry.stat().st_ino
    load(fault="no-locks")
    assert entry.stat().st_ino == inode


def test_a_missing_validation_stamp_does_not_replace_a_valid_entry(load, cache):
    load()
    (entry,) = list_cache_entries(cache)
    with entry.open("rb") as open_file:
        entry.with_suffix(".receipt").unlink()
        load()
        assert os.fstat(open_file.fileno()).st_nlink == 1


def test_racing_and_killed_processes_leave_the_cache_valid(load, cache):
    for arch in ("9.0", "8.0"):
        with pytest.raises(subprocess.CalledProcessError, match="SIGSYS"):
            load(arch=arch, fault="kill")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: load(), range(8)))
    assert len(list_cache_entries(cache)) == 1 and not list(cache.glob("code/*.part"))


@pytest.mark.parametrize("heartbeat_count", [0, 6])
def test_readers_wait_for_a_writer_only_while_it_has_a_heartbeat(hosts, load, library, cache, heartbeat_count):
    load()
    (entry,) = list_cache_entries(cache)
    temporary_file = entry.rename(entry.with_suffix(".part"))
    faults = {"LD_PRELOAD": hosts.build_mock(X86, "faults.c", "faults.so"), "FAULT": "no-locks"}
    variables = {"MULTIDIFF_ARCH": "9.0", "MULTIDIFF_CACHE_DIR": cache, "MULTIDIFF_DEBUG": 1, **faults}
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(hosts.run, library, **variables)
        for _ in range(heartbeat_count):
            time.sleep(1)
            os.utime(temporary_file)
        if heartbeat_count:
            temporary_file.rename(entry)
        process = waiter.result()
    assert list(map(extract_code, parse_printed_containers(process.stdout))) == select_code("sm_90", UNITS)
    assert (b"sm_90: found 4" if heartbeat_count else b"sm_90: rebuilt 4") in process.stderr and list_cache_entries(
        cache
    ) == [entry]


def test_a_stale_temporary_file_in_a_read_only_cache_does_not_block_loading(hosts, load, library, cache):
    load()
    (entry,) = list_cache_entries(cache)
    temporary_file = entry.rename(entry.with_suffix(".part"))
    faults = {"LD_PRELOAD": hosts.build_mock(X86, "faults.c", "faults.so"), "FAULT": "no-removing"}
    variables = {"MULTIDIFF_ARCH": "9.0", "MULTIDIFF_CACHE_DIR": cache, **faults}
    command = [hosts.build_mock(X86, "load.c", "load"), library]
    process = subprocess.run(command, env=variables, capture_output=True, check=True, timeout=10)
    assert (
        list(map(extract_code, parse_printed_containers(process.stdout))) == select_code("sm_90", UNITS)
        and temporary_file.exists()
    )


def test_a_full_cache_is_trimmed_below_its_limit(load, cache):
    (cache / "code").mkdir(0o700, parents=True)
    for index in range(100):
        (cache / "code" / f"{index:064x}").touch()
        os.truncate(cache / "code" / f"{index:064x}", 1_000_000)
    load(MULTIDIFF_CACHE_SIZE="100MB")
    assert 92e6 < sum(entry.stat().st_size for entry in list_cache_entries(cache)) < 94e6


def test_warming_needs_no_load_and_the_listing_names_the_library(hosts, cli, library, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("MULTIDIFF_CACHE_DIR", str(cache))
    cli("cache", "--warm", library, "--arch", "9.0;8.0 8.6", "--arch", "gfx906")
    libraries = json.loads(cli("cache", "--json").stdout)["libraries"]
    assert [(row["name"], row["items"]) for row in libraries] == [("original.so", 3)]
    assert b"    original.so: 3 items" in cli("cache").stdout
    cli("cache", "--warm", library, env={**os.environ, "MULTIDIFF_ARCH": "9.0,12.0"})
    corrupt_library = write_corrupt_copy(library, ".multidiff", tmp_path)
    for arch, targets in (("8.9", "sm_80"), ("gfx906", "gfx906"), ("12.0 9.0", "sm_90 sm_120")):
        assert hosts.get_registered_code(
            corrupt_library, MULTIDIFF_ARCH=arch, MULTIDIFF_CACHE_DIR=cache
        ) == select_code(targets, UNITS)


def test_warming_rejects_invalid_input(cli, library, cache, tmp_path, monkeypatch):
    def get_error(*arguments, **variables):
        return cli("cache", "--warm", *arguments, status=1, env={**os.environ, **variables}).stderr

    monkeypatch.setenv("MULTIDIFF_CACHE_DIR", str(cache))
    assert "--warm requires --arch" in get_error(library)
    assert "19.9: is not a known GPU" in get_error(library, "--arch", "19.9")
    assert "original.so: is not a packed" in get_error(library.with_name("original.so"), "--arch", "9.0")
    assert "absent: No such file" in get_error("absent", "--arch", "9.0")
    assert "docs: holds no packed" in get_error(ROOT / "docs", "--arch", "9.0")
    assert "another release" in get_error(ROOT / "tests/golden/packed-2.so", "--arch", "9.0")
    assert "corrupt.so: cannot rebuild its code" in get_error(
        write_corrupt_copy(library, ".multidiff", tmp_path, 31), "--arch", "9.0"
    )
    assert "leaves no room" in get_error(library, "--arch", "9.0", MULTIDIFF_CACHE_SIZE="10k")
