"""Files of an unexpected type at the paths that `Archive.path` uses in the cache."""

import os
import shutil

import pytest

from multidiff.runtime.files import eviction

FILE_FACTORIES = {
    "file": lambda path: path.write_bytes(b"unexpected"),
    "directory": lambda path: (path / "inside").mkdir(0o700, parents=True),
    "pipe": lambda path: os.mkfifo(path, 0o600),
    "loop": lambda path: path.symlink_to(path),
}
pytestmark = pytest.mark.skipif(os.name != "posix", reason="creates pipes and symlinks")


@pytest.fixture
def archive(encoded, private_cache):
    return encoded({"a": b"code"})


def replace_path(path, file_type):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    FILE_FACTORIES[file_type](path)


@pytest.mark.parametrize("file_type", FILE_FACTORIES)
@pytest.mark.parametrize("name", [".", "contents", "receipt", "lock", "../../files.leases"])
def test_unexpected_file_is_replaced_on_rebuild(archive, name, file_type):
    path = archive.path("a")
    path.write_bytes(b"modified")
    replace_path((path.parents[1] / name).resolve(), file_type)
    assert archive.path("a").read_bytes() == b"code"


@pytest.mark.parametrize("file_type", ["file", "pipe", "loop"])
def test_eviction_ignores_non_directories(archive, file_type):
    entry = archive.path("a").parents[1].with_name("0" * 32)
    FILE_FACTORIES[file_type](entry)
    eviction.trim_directory(entry.parent, 0)
    assert os.path.lexists(entry) and len(eviction.list_entries(entry.parent)) == 1


def test_eviction_handles_out_of_range_timestamp(archive):
    entry = archive.path("a").parents[1].with_name("0" * 32)
    entry.mkdir(0o700)
    os.utime(entry, (0, 1 << 40))
    eviction.trim_directory(entry.parent, 0)
    assert not entry.exists()
