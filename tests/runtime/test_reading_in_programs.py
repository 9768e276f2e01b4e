"""Reading archives from programs: threads, forks, the block and file caches, and the example package."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import multidiff
from multidiff.runtime.files import user_cache
from tests import builders
from tests.builders import ROOT, SAMPLE, read_tree

FILES = {f"sample/{name}": data for name, data in read_tree(SAMPLE).items()}
LIBRARY = builders.build_hip_bundle({"gfx90a": b"first" * 9999, "gfx942": b"second" * 9999})


@pytest.fixture
def cache(private_cache, tmp_path):
    return tmp_path / "cache" / "files"


def test_library_name_selects_device_code_only_with_arch(encoded):
    archive = encoded({"k.hipfb": LIBRARY})
    assert archive.read("k.hipfb") == archive.read() == LIBRARY
    assert archive.read("k.hipfb", "gfx942") == archive.read(arch="gfx942") == b"second" * 9999


@pytest.mark.parametrize("cache_size", [0, 2_000_000, 1 << 27])
def test_concurrent_reads_succeed_with_any_cache_size(sample_archive, cache_size):
    with multidiff.open(sample_archive, cache_size=cache_size) as archive, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(archive.read, list(FILES) * 4)) == list(FILES.values()) * 4


def test_block_cache_keeps_recent_blocks_within_limit(sample_archive):
    stored = bytearray(sample_archive.read_bytes())
    archive, still_readable = multidiff.open(stored, cache_size=300_000), {}
    assert {name: archive.read(name) for name in FILES} == FILES
    stored[:] = bytes(len(stored))
    for name in FILES:
        with contextlib.suppress(multidiff.DamagedArchiveError):
            still_readable[name] = archive.read(name)
    assert list(FILES)[-1] in still_readable
    assert sum(map(len, still_readable.values())) <= 300_000 < sum(map(len, FILES.values()))


@pytest.mark.parametrize("cache_size", [0, 1 << 27])
def test_every_member_type_is_read_through_block_cache(cache_size):
    stored = bytearray((ROOT / "tests/golden/containers.mdiff").read_bytes())
    archive = multidiff.open(stored, cache_size=cache_size)
    expected_contents = {member.name: archive.read(member.name) for member in archive.members}
    stored[:] = bytes(len(stored))
    for name, contents in expected_contents.items():
        with contextlib.nullcontext() if cache_size else pytest.raises(multidiff.DamagedArchiveError):
            assert archive.read(name) == contents


def test_read_after_close_raises(encoded):
    archive = encoded({"a": b"text"})
    archive.close()
    with pytest.raises(ValueError, match="closed"):
        archive.read()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_child_forked_during_reads_can_read(sample_archive):
    with multidiff.open(sample_archive, cache_size=2_000_000) as archive:
        assert {name: archive.read(name) for name in FILES} == FILES
        stop = threading.Event()
        reader = threading.Thread(
            target=lambda: [archive.read(name) for _ in iter(stop.is_set, True) for name in FILES]
        )
        reader.start()
        statuses = []
        for _ in range(8):
            if not (child := os.fork()):
                signal.alarm(60)
                try:
                    os._exit({name: archive.read(name) for name in FILES} != FILES)
                finally:
                    os._exit(2)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        reader.join()
    assert statuses == [0] * 8


def test_path_returns_thin_file_and_repairs_it(encoded, cache):
    archive = encoded({"lib/k.hipfb": LIBRARY})
    path, full_path = archive.path("k.hipfb", "gfx90a"), archive.path("lib/k.hipfb")
    thin_contents, inode = path.read_bytes(), path.stat().st_ino
    assert path.is_relative_to(cache) and path.name == "k.hipfb" and full_path.read_bytes() == LIBRARY
    assert builders.format_hip_id("gfx942") not in builders.parse_bundle(thin_contents)
    assert archive.path(arch="gfx90a:xnack-").stat().st_ino == inode
    path.write_bytes(thin_contents[:-1] + b"?")
    assert archive.path("k.hipfb", "gfx90a").read_bytes() == thin_contents
    shutil.rmtree(cache)
    assert archive.path("k.hipfb", "gfx90a").read_bytes() == thin_contents


def test_concurrent_processes_recover_from_killed_builder(encoded, cache, tmp_path):
    encoded({"k.hipfb": LIBRARY})
    read_script = "import sys, multidiff; sys.stdout.buffer.write(multidiff.open('archive0.mdiff').path().read_bytes())"
    kill_script = (
        "import os, multidiff.runtime.files.file_cache as c; c._compute_digest = lambda *_: os.kill(os.getpid(), 9); "
    )
    assert abs(subprocess.run([sys.executable, "-c", kill_script + read_script], cwd=tmp_path).returncode) == 9
    processes = [
        subprocess.Popen([sys.executable, "-c", read_script], cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(8)
    ]
    assert [process.communicate()[0] for process in processes] == [LIBRARY] * 8
    assert sorted(path.name for path in cache.rglob("*") if path.is_file()) == ["k.hipfb", "lock", "receipt"]


def test_cache_falls_back_to_private_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("MULTIDIFF_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/no-home")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    directory = user_cache.get_cache_directory()
    assert directory.parent == tmp_path
    directory.chmod(0o777)
    with pytest.raises(multidiff.OutputError, match="not private"):
        user_cache.get_cache_directory()


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the example's libraries are for x86-64")
def test_example_package_loads_best_build(tmp_path, cache):
    shutil.copytree(ROOT / "docs/example/fastkernels", tmp_path / "fastkernels")
    multidiff.encode(SAMPLE / "cpu", tmp_path / "fastkernels/builds.mdiff", force=True)
    environment_without_avx2 = {**os.environ, "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2"}
    assert b"x86-64-v2" in subprocess.check_output(
        [sys.executable, "-m", "fastkernels"], cwd=tmp_path, env=environment_without_avx2
    )
    assert b"escapes after 5 steps" in subprocess.check_output([sys.executable, "-m", "fastkernels"], cwd=tmp_path)
