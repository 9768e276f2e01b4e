import itertools
import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

import multidiff
from multidiff.encoding.plan import splitting
from multidiff.encoding.tuning import ARCHIVE_TUNINGS
from multidiff.encoding.write import block_encoder
from tests.builders import SAMPLE, read_tree, write_tree
from tests.hosts import Hosts
from tests.tools import Tools
from tests.windows_hosts import WindowsHosts
from tests.wine import Wine

_COMMON_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=40, derandomize=True, **_COMMON_SETTINGS)
settings.register_profile("long", max_examples=2000, **_COMMON_SETTINGS)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


_demote = block_encoder.demote_segments


def _fail_on_demotion(segments, suspects):
    raise AssertionError(f"a codec rebuilt wrong bytes: {segments[suspects][['kind', 'codec']].tolist()[:9]}")


block_encoder.demote_segments = _fail_on_demotion


@pytest.fixture
def with_demotion(monkeypatch):
    """Enable the fallback to the generic codec. It is off by default in tests, because it would hide codec bugs."""
    monkeypatch.setattr(block_encoder, "demote_segments", _demote)


@pytest.fixture(scope="session")
def tool():
    return Tools()


@pytest.fixture(scope="session")
def hosts(tool, tmp_path_factory):
    return Hosts(tool, tmp_path_factory.mktemp("hosts"))


@pytest.fixture(scope="session")
def windows_hosts(tool, wine, tmp_path_factory):
    return WindowsHosts(tool, wine, tmp_path_factory.mktemp("windows-hosts"))


@pytest.fixture(scope="session")
def wine(tool):
    """Runs a Windows program; see `Wine`."""
    tool("wine", "--version")
    return Wine()


@pytest.fixture
def encoded(tmp_path):
    """Writes `files` to a new directory and opens an archive of them. With `named`, each file is a separate input."""
    counter, archives = itertools.count(), []

    def run(files, named=False, **options):
        index = next(counter)
        root = write_tree(tmp_path / f"input{index}", files)
        # The directory's own name would be stored, so its children are passed as the inputs.
        inputs = [root / name for name in files] if named else sorted(root.iterdir())
        archives.append(multidiff.open(multidiff.encode(inputs, tmp_path / f"archive{index}.mdiff", **options).path))
        return archives[-1]

    yield run
    for archive in archives:
        archive.close()


@pytest.fixture
def extracted(tmp_path):
    """Extracts into a new directory, and returns the extracted names."""
    counter = itertools.count()

    def run(archive, arch, **options):
        output_directory = tmp_path / f"out{next(counter)}"
        archive.extract(output_directory, arch, **options)
        return sorted(read_tree(output_directory))

    return run


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MULTIDIFF_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def cli(tmp_path):
    """Runs the command in `tmp_path`, and checks its exit status and that it printed no traceback."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "multidiff", *map(os.fspath, arguments)]
        process = subprocess.run(
            command, cwd=tmp_path, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        )
        process.stderr = process.stderr.decode().replace(os.linesep, "\n")
        assert "Traceback" not in process.stderr
        assert process.returncode == status, process.stderr
        return process

    return run


@pytest.fixture(scope="session")
def sample_archive(tmp_path_factory):
    return multidiff.encode(SAMPLE, tmp_path_factory.mktemp("sample") / "sample.mdiff").path


@pytest.fixture
def small_blocks(monkeypatch):
    """Reduces the piece and block sizes, so that kilobytes of input exercise the code for hundreds of megabytes."""

    def set_piece_size(size):
        monkeypatch.setattr(splitting, "PIECE_SIZE", size)
        monkeypatch.setitem(
            ARCHIVE_TUNINGS, "default", ARCHIVE_TUNINGS["default"]._replace(block_size=size + size // 3)
        )

    return set_piece_size
