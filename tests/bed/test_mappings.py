"""Some builds of HIP 7 read a bundle only as far as the mapping that holds its header."""

import multidiff
from tests import bed

CHECK_MAPPING_SIZES = """
import struct
assert not ctypes.CDLL(sys.argv[1]).hipSetDevice(0)
memory = os.open("/proc/self/mem", os.O_RDONLY)
for line in open("/proc/self/maps").readlines():
    start, end = (int(address, 16) for address in line.split()[0].split("-"))
    if len(line.split()) == 5 and (table := os.pread(memory, 4096, start)).startswith(b"__CLANG_OFFLOAD_BUNDLE__"):
        print(end - start >= sum(struct.unpack_from("<QQ", table, table.index(b"hipv4-") - 24)))
"""


def test_rebuilt_or_cached_bundle_is_in_one_mapping(tmp_path):
    packed = multidiff.pack(bed.sample("hip6"), directory=tmp_path, effort="fast").path
    for _ in range(2):
        run = bed.run_python(CHECK_MAPPING_SIZES, [packed], "gfx90a", MULTIDIFF_CACHE_DIR=tmp_path / "cache")
        assert run[:3] == (0, "True\n" * 3, "")
