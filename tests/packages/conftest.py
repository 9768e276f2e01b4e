import pytest

from tests.hosts import BUNDLE, FATBIN
from tests.packages.samples import CONTAINERS, LIBRARY_PATH, STORE_MEMBER_PATHS
from tests.wheels import WHEEL_NAME, make_wheel


@pytest.fixture(scope="session")
def files(hosts, tmp_path_factory):
    """A package with one library that has device code, and one that has none."""
    directory = tmp_path_factory.mktemp("files")
    return {
        "demo/__init__.py": b"",
        LIBRARY_PATH: hosts.build(directory / "host", CONTAINERS).read_bytes(),
        "demo/plain.so": hosts.build(directory / "plain", []).read_bytes(),
    }


@pytest.fixture(scope="session")
def wheel(files, tmp_path_factory):
    return make_wheel(tmp_path_factory.mktemp("wheel") / WHEEL_NAME, files)


@pytest.fixture(scope="session")
def store_libraries(hosts, tmp_path_factory):
    """Libraries for which a store pays."""
    directory = tmp_path_factory.mktemp("libraries")
    return {
        name: hosts.build(directory / name, [FATBIN] * (index + 2) + [BUNDLE]).read_bytes()
        for index, name in enumerate(STORE_MEMBER_PATHS)
    }
