"""Fuzz targets that corrupt a cache. Whatever it contains, a lookup must return the correct data without blocking."""

import functools
import os
import random
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import multidiff
from multidiff.core.cache.entry_layout import CachedContainerRow, CacheEntryHeader
from multidiff.core.language import get_dtype
from multidiff.core.language.layout import StructLayout
from multidiff.core.language.structs import convert_from_words
from multidiff.core.loader import gpus, offline
from multidiff.core.loader.manifest.layout import FOR_CUDA, FOR_HIP, Manifest
from multidiff.core.loader.rebuilding import provider
from multidiff.core.support.arena import ScopedArena
from multidiff.runtime import kernels
from multidiff.runtime.files import eviction, leases
from multidiff.runtime.files.user_cache import CODE_DIRECTORY, FILES_DIRECTORY
from scripts.fuzzing import cases, samples
from scripts.fuzzing.cases import Case, Edit, MutableTable
from scripts.fuzzing.manifests import find_section
from tests.builders import read_tree, write_tree

_HEADER, _ROW = get_dtype(CacheEntryHeader), get_dtype(CachedContainerRow)
# In seconds. It is below the timeout after which a write lock without a heartbeat is stale.
_MAX_WAIT_SECONDS = 3
_FILES = {"libs/a.so": b"first" * 30, "libs/b.so": "a.so", "libs/inner/c.txt": b"second"}


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _corrupt_cache(edit: Edit, paths: Sequence[Path], list_tables: Callable[[bytes], list[MutableTable]]) -> None:
    rng = random.Random(edit.location_seed)
    path, other_path, action = rng.choice(paths), rng.choice(paths), rng.randrange(16)
    # An earlier edit may have removed the directory or replaced it with a FIFO.
    with suppress(OSError):
        if action < 7:
            original = path.read_bytes() if path.is_file() else b""
            changed = bytearray(original)
            cases.apply_edit(edit._replace(location_seed=rng.getrandbits(32)), changed, original, list_tables(original))
            if path.is_file() or not os.path.lexists(path):
                path.write_bytes(changed)
        elif action == 7 and not path.is_symlink():
            path.chmod(rng.choice((0o700, 0o770, 0o777)))
        elif action == 8:
            os.utime(path, (0, rng.choice((0, 1, 1 << 31, 1 << 40))), follow_symlinks=False)
        else:
            other_data = other_path.read_bytes() if other_path.is_file() else b""
            _remove_path(path)
            rng.choice(
                (
                    lambda: None,
                    lambda: path.write_bytes(other_data),
                    lambda: path.write_bytes(other_data),
                    lambda: os.mkfifo(path, 0o600),
                    lambda: write_tree(path, {"inside": b""}),
                    lambda: path.symlink_to(other_path),
                )
            )()


def _list_entry_tables(data: bytes) -> list[MutableTable]:
    rows = MutableTable(_HEADER.itemsize, 3 * _ROW.itemsize, _ROW.itemsize)
    return [MutableTable(0, 16), rows, rows, rows, MutableTable(0, len(data) or 1, 64)]


def _list_and_clear(directory: Path) -> None:
    eviction.list_entries(directory)
    eviction.trim_directory(directory, 0)


@functools.cache
def prepare() -> bytes:
    return samples.build_packed("ld", samples.ALL_CONTAINER_FORMATS).read_bytes()


def _get_containers(group: int, is_lazy: bool, is_deferred: bool, arch: str) -> list[bytes]:
    """Return the containers of `group` that the loader's code provider yields for the GPUs in `arch`."""
    data, code_provider, requested_gpus = prepare(), provider.CodeProvider(), gpus.GpuSet()
    manifest = convert_from_words(StructLayout(Manifest), iter(kernels.find_manifest(data, find_section(data).offset)))
    provider.initialize_provider(code_provider, manifest, 0, 1)
    gpus.parse_arch_variable(arch.encode(), requested_gpus)
    first, end = map(int, code_provider.row.groups[group : group + 2])
    first = end - 1 if is_lazy else first
    code_request = provider.CodeRequest(group=group, first=first, count=end - first, is_deferred=is_deferred)
    with ScopedArena() as arena:
        provider.get_or_rebuild_code(code_provider, code_request, requested_gpus, arena)
    entry = code_request.memory
    rows = entry[_HEADER.itemsize :][: code_request.count * _ROW.itemsize].view(_ROW).tolist()
    starts = [start for start, size, _ in rows if size]
    assert len(set(starts)) == len(starts), "two containers share their pages"
    containers = [entry[start : start + size].tobytes() for start, size, _ in rows]
    offline.free_cache_entry(entry)
    return containers


@functools.cache
def _rebuild_uncached(group: int, is_lazy: bool, arch: str) -> list[bytes]:
    os.environ["MULTIDIFF_CACHE_SIZE"] = "0"
    return _get_containers(group, is_lazy, False, arch)


def fuzz_code_cache(case: Case, directory: Path) -> str:
    """Corrupt the loader's cache: its entries, validation stamps and temporary files."""
    rng, code_directory = case.rng, directory / "cache" / CODE_DIRECTORY
    group, is_lazy = rng.choice(((FOR_CUDA, False), (FOR_CUDA, True), (FOR_HIP, False)))
    is_deferred, arch = rng.random() < 0.5, rng.choice(samples.GPUS[1::2])
    expected = _rebuild_uncached(group, is_lazy, arch)
    os.environ["MULTIDIFF_CACHE_SIZE"] = rng.choice(("1MB", "1MB", "40k"))
    for cached_group in (group, rng.choice((FOR_CUDA, FOR_HIP))):
        _get_containers(cached_group, False, is_deferred, arch if cached_group == group else "9.0,gfx906")
    # Inodes and times differ between runs, but names do not.
    keys = sorted({path.with_suffix("") for path in code_directory.iterdir()})
    paths = [key.with_suffix(suffix) for key in keys for suffix in ("", "", "", ".receipt", ".part")]
    for edit in case.edits:
        _corrupt_cache(edit, paths, _list_entry_tables)
    start_time = time.monotonic()
    for _ in range(2):
        assert _get_containers(group, is_lazy, is_deferred, arch) == expected, (
            "the cached code differs from the rebuilt code"
        )
    assert time.monotonic() - start_time < _MAX_WAIT_SECONDS, "the lookup blocked although no writer holds the lock"
    _list_and_clear(code_directory)
    return "correct"


@functools.cache
def _open_sample_archive() -> multidiff.Archive:
    directory = write_tree(samples.create_directory(), _FILES)
    return multidiff.open(multidiff.encode(directory / "libs", directory / "archive", effort="fast").path)


def fuzz_file_cache(case: Case, directory: Path) -> str:
    """Corrupt the file cache of `Archive.path` and `Archive.tree`."""
    cache = directory / "cache"
    _open_sample_archive().tree()
    paths = sorted(path for path in cache.rglob("*") if path != cache / FILES_DIRECTORY)
    while leases._descriptors:
        os.close(leases._descriptors.popitem()[1])
    for edit in case.edits:
        _corrupt_cache(edit, paths, lambda data: [MutableTable(0, len(data) or 1)])
    if case.rng.random() < 0.3:
        _list_and_clear(cache / FILES_DIRECTORY)
    assert read_tree(_open_sample_archive().tree()) == _FILES, "the cached files differ from the archive's"
    return "correct"
