import pytest

import multidiff
from tests.core.loader.units import UNITS
from tests.hosts import X86, select_code


@pytest.fixture(scope="session")
def library(hosts, tmp_path_factory):
    """A packed library that registers its containers with a mock runtime, so they are rebuilt at load time."""
    original = hosts.build(tmp_path_factory.mktemp("loader") / "original.so", UNITS)
    return multidiff.pack(original, original.with_name("packed.so"), effort="fast").path


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def load(hosts, library, cache):
    """Loads `library` and asserts that exactly `targets` are registered, by default those of one NVIDIA GPU."""

    def load_library(targets="sm_90", arch="9.0", fault=None, **variables):
        fault_variables = (
            {"LD_PRELOAD": hosts.build_mock(X86, "faults.c", "faults.so"), "FAULT": fault} if fault else {}
        )
        settings = {"MULTIDIFF_CACHE_DIR": cache, **fault_variables, **variables}
        assert hosts.get_registered_code(library, MULTIDIFF_ARCH=arch, **settings) == select_code(targets, UNITS)

    return load_library
