import sysconfig

import pytest

import multidiff
from tests.sdist.releases import FUTURE_TAG, NATIVE_TAG, extract_sdist, make_release_wheel

# The sample release is for this platform. A test runs the backend on Windows through Wine.
collect_ignore_glob = [] if sysconfig.get_platform() == "linux-x86_64" else ["test_*.py"]


@pytest.fixture(scope="session")
def release_wheels(tmp_path_factory):
    """The first wheel suits this interpreter."""
    directory = tmp_path_factory.mktemp("wheelhouse")
    return [make_release_wheel(directory, tag) for tag in (NATIVE_TAG, "cp310-abi3-manylinux1_x86_64", FUTURE_TAG)]


@pytest.fixture(scope="session")
def release_sdist(release_wheels, tmp_path_factory):
    return multidiff.sdist(release_wheels, tmp_path_factory.mktemp("upload")).path


@pytest.fixture
def sdist_root(release_sdist, tmp_path):
    return extract_sdist(release_sdist, tmp_path / "source")
