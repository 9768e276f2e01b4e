"""The user's cache: its trust checks, its eviction, and the `cache` command."""

import fcntl
import hashlib
import json
import os
import random
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import multidiff
from multidiff.runtime.units import parse_size
from tests.builders import write_tree

FILES = {name: random.Random(name).randbytes(100_000) for name in "abcd"}
OLD_KEY, NEW_KEY = "0" * 64, "f" * 64
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="changes the owner of files")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    directory = write_tree(tmp_path_factory.mktemp("cached"), FILES)
    with multidiff.open(
        multidiff.encode([directory / name for name in FILES], directory / "k.mdiff").path
    ) as opened_archive:
        opened_archive.file = directory / "k.mdiff"
        yield opened_archive


@pytest.fixture(autouse=True)
def cache(archive, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("MULTIDIFF_CACHE_DIR", str(tmp_path / "parent/cache"))
    monkeypatch.delenv("MULTIDIFF_CACHE_SIZE", raising=False)
    return tmp_path / "parent/cache"


def request_paths_in_subprocess(archive, *names):
    script = "import sys, multidiff; [multidiff.open(sys.argv[1]).path(name) for name in sys.argv[2:]]"
    subprocess.run([sys.executable, "-c", script, archive.file, *names], check=True)


def list_cached_files(cache):
    return sorted(path.name for path in cache.glob("files/*/contents/*"))


def test_evicts_least_recently_used_file_first(archive, cache, monkeypatch):
    monkeypatch.setenv("MULTIDIFF_CACHE_SIZE", "280 kB")
    for name in "abac":
        request_paths_in_subprocess(archive, name)
    assert list_cached_files(cache) == ["a", "c"]


def test_leased_entry_is_not_evicted(archive, cache, cli, monkeypatch):
    monkeypatch.setenv("MULTIDIFF_CACHE_SIZE", "0")
    leased_path = archive.path("a")
    request_paths_in_subprocess(archive, "b", "c")
    assert list_cached_files(cache) == ["a", "b", "c"]
    assert "running processes use: 1 item" in cli("cache", "--clear").stderr
    assert list_cached_files(cache) == ["a"] and leased_path.read_bytes() == FILES["a"]


def test_leases_share_one_descriptor(archive):
    archive.path("a")
    descriptor_count = len(os.listdir("/proc/self/fd"))
    assert [archive.path(name).read_bytes() for name in FILES] == list(FILES.values())
    assert len(os.listdir("/proc/self/fd")) == descriptor_count


def test_cache_command_lists_trims_and_clears(archive, cache, cli, monkeypatch):
    request_paths_in_subprocess(archive, "a")
    user_files = {"code/main.c": b"mine", "files/notes/a.txt": b"mine", "thesis": b"mine"}
    code = {OLD_KEY: FILES["a"], f"{OLD_KEY}.receipt": b"r", NEW_KEY: FILES["b"], f"{NEW_KEY}.receipt": b"r"}
    (cache / "code").mkdir(0o700)
    write_tree(cache, user_files | {f"code/{name}": data for name, data in code.items()})
    for name, age in zip(code, (50, 60, 90, 10), strict=True):
        os.utime(cache / "code" / name, (0, 1000 - age))
    report = json.loads(cli("cache", "--json").stdout)
    assert (report["path"], report["limit"]) == (str(cache), 4 * 10**9)
    assert (report["code"]["items"], report["files"]["items"]) == (2, 1) and 200_000 < report["code"]["size"] < 300_000
    monkeypatch.setenv("MULTIDIFF_CACHE_SIZE", "0.15M")
    assert b"packed libraries: 1 item" in cli("cache", "--trim").stdout
    with (cache / "code" / NEW_KEY).open("rb") as mapped:
        fcntl.flock(mapped, fcntl.LOCK_SH)
        cli("cache", "--clear")
    assert sorted(os.listdir(cache / "code")) == [NEW_KEY, f"{NEW_KEY}.receipt", "main.c"] and not list_cached_files(
        cache
    )
    cli("cache", "--clear")
    assert os.listdir(cache / "code") == ["main.c"] and all((cache / name).exists() for name in user_files)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *{"0": 0, "12b": 12, "1.5G": 1_500_000_000, " 100 MB ": 10**8, "2GiB": 2 << 30, "3k": 3000}.items(),
        *{"0.0009T": 9 * 10**8, ".5G": 5 * 10**8, "1.000001 KiB": 1024, "9" * 18 + "T": 4611686 * 10**12}.items(),
        *((text, None) for text in (".", "", "-1", "1e9", "1,5G", "5i", "GB", "٣")),
    ],
)
def test_parse_size(text, size):
    assert parse_size(text) == size


def test_invalid_size_limit_is_rejected(cli, monkeypatch):
    monkeypatch.setenv("MULTIDIFF_CACHE_SIZE", "lots")
    assert "MULTIDIFF_CACHE_SIZE=lots: is not a size" in cli("cache", status=1).stderr


def replace_with_other_code(path):
    path.write_bytes(b"other")
    (path.parents[1] / "receipt").write_bytes(hashlib.sha256(b"other").digest())


PERMISSION_CHANGES = [
    pytest.param(lambda path: path.chmod(0o707), id="mode"),
    pytest.param(lambda path: os.chown(path, -1, 12345) or path.chmod(0o770), id="group", marks=requires_root),
    pytest.param(lambda path: os.chown(path, 12345, -1), id="owner", marks=requires_root),
]


@pytest.mark.parametrize("grant_access", PERMISSION_CHANGES)
@pytest.mark.parametrize("directory", ["..", ".", "files"])
def test_cache_writable_by_another_user_is_not_used(archive, cache, tmp_path, grant_access, directory):
    replace_with_other_code(archive.path("a"))
    grant_access(cache / directory)
    with pytest.warns(RuntimeWarning, match="is not private"):
        path = archive.path("a")
    assert path.is_relative_to(tmp_path / "temporary") and path.read_bytes() == FILES["a"]


@pytest.mark.parametrize("grant_access", PERMISSION_CHANGES)
@pytest.mark.parametrize("levels_up", [0, 1, 2])
def test_file_writable_by_another_user_is_rebuilt(archive, grant_access, levels_up):
    path = archive.path("a")
    replace_with_other_code(path)
    grant_access([path, *path.parents][levels_up])
    assert archive.path("a").read_bytes() == FILES["a"]


def test_cache_is_private_under_any_umask(archive, cache):
    previous_umask = os.umask(0)
    try:
        path = archive.path("a")
    finally:
        os.umask(previous_umask)
    assert [ancestor for ancestor in [path, *path.parents[:5]] if ancestor.stat().st_mode & 0o022] == []


@pytest.mark.parametrize("mode", [0o777, 0o703])
def test_untrusted_directory_is_reported_with_mode_and_fix(cache, cli, tmp_path, mode):
    cache.mkdir(parents=True)
    cache.chmod(mode)
    message = cli("cache", env={**os.environ, "TMPDIR": str(tmp_path / "temporary")}).stderr
    assert f"{cache}: is not private (mode 0{mode:o}, owner ID {os.geteuid()}); run `chmod go-w` on it" in message
    assert "set MULTIDIFF_CACHE_DIR" not in message


def test_command_reports_untrusted_default_directory(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("MULTIDIFF_CACHE_DIR")
    (tmp_path / "multidiff").mkdir()
    (tmp_path / "multidiff").chmod(0o777)
    variables = {"XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path / "temporary")}
    assert "multidiff: is not private (mode 0777" in cli("cache", env=os.environ | variables).stderr


@requires_root
def test_directory_of_another_user_is_reported_with_owner(archive, cache):
    cache.mkdir(0o700, parents=True)
    os.chown(cache, 12345, -1)
    with pytest.warns(RuntimeWarning, match=r"\(mode 0700, owner ID 12345\); point MULTIDIFF_CACHE_DIR"):
        archive.path("a")


def lock_lease_byte(lease_file, entry, lock_type):
    """Lock the byte that releases 2.0.0 and 3.0.0 lock for `entry`."""
    request = struct.pack("hhqqi4x", lock_type, os.SEEK_SET, int(entry.name[:15], 16), 1, 0)
    fcntl.fcntl(lease_file, fcntl.F_OFD_SETLK, request)


def test_leases_are_compatible_with_older_releases(archive, cache, cli):
    request_paths_in_subprocess(archive, "b", "c")
    with (cache / "files.leases").open("r+b") as lease_file:
        with pytest.raises(BlockingIOError):
            lock_lease_byte(lease_file, archive.path("a").parents[1], fcntl.F_WRLCK)
        lock_lease_byte(lease_file, next(cache.glob("files/*/contents/b")).parents[1], fcntl.F_RDLCK)
        cli("cache", "--clear")
    assert list_cached_files(cache) == ["a", "b"]


def test_builder_waits_for_build_lock_of_older_releases(archive):
    path = archive.path("a")
    path.write_bytes(b"modified")
    with ThreadPoolExecutor() as pool:
        with (path.parents[1] / "lock").open("ab") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            future = pool.submit(archive.path, "a")
            assert not wait([future], timeout=0.3).done and path.read_bytes() == b"modified"
        assert future.result().read_bytes() == FILES["a"]
