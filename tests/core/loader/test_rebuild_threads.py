"""Containers that are large enough for the loader to decode and compress one block on several threads."""

import os

import pytest

import multidiff
from multidiff.core.vendor.parallel_compression import MAX_CHUNK_SIZE
from tests.builders import LZ4, ZSTD, build_fatbin, build_fatbin_entry, read_cubin
from tests.hosts import X86, select_code

CUBIN = read_cubin(90)
# The copies differ, so all are stored, and they share one block of more than 100,000 instructions.
UNITS = [build_fatbin(build_fatbin_entry(90, CUBIN + bytes(8 * index))) for index in range(50)]
UNITS += [
    build_fatbin(build_fatbin_entry(90, CUBIN + bytes(MAX_CHUNK_SIZE) + CUBIN, flags=codec)) for codec in (ZSTD, LZ4)
]


@pytest.fixture(scope="module")
def large_library(hosts, tmp_path_factory):
    original = hosts.build(tmp_path_factory.mktemp("threads") / "original.so", UNITS)
    return multidiff.pack(original, original.with_name("packed.so"), effort="fast", repack=True).path


def test_the_registered_bytes_do_not_depend_on_the_available_threads(hosts, large_library):
    variables = {"MULTIDIFF_ARCH": "9.0", "MULTIDIFF_CACHE_SIZE": 0}
    assert hosts.get_registered_code(large_library, **variables) == select_code("sm_90", UNITS)
    expected = hosts.run(large_library, **variables).stdout

    fault_injector = hosts.build_mock(X86, "faults.c", "faults.so")
    assert hosts.run(large_library, LD_PRELOAD=fault_injector, FAULT="no-threads", **variables).stdout == expected

    processors = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(processors)})
    try:
        assert hosts.run(large_library, **variables).stdout == expected
    finally:
        os.sched_setaffinity(0, processors)
