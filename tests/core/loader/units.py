"""The containers of the library that the loader's tests share, and helpers to list its cache and to corrupt it."""

from multidiff.runtime.formats import elf
from tests.builders import PTX, build_fatbin, build_fatbin_entry, build_hip_bundle, read_cubin, read_hsaco, write_tree
from tests.hosts import ALL_TARGETS

FATBIN = build_fatbin(
    *(build_fatbin_entry(sm, read_cubin(sm)) for sm in (80, 90, 120)), build_fatbin_entry(75, b"PTX\0", PTX)
)
FEATURES = ["gfx90a:xnack+", "gfx90a:xnack-"]
BUNDLE = build_hip_bundle(
    {gpu: read_hsaco(gpu.partition(":")[0]) for gpu in ("gfx906", *FEATURES, "gfx1030", "gfx1100")}
)
UNITS = [FATBIN] * 4 + [BUNDLE] * 2
ALL = " ".join([ALL_TARGETS, "sm_75 gfx1030", *FEATURES])


def list_cache_entries(cache):
    return sorted(path for path in cache.glob("code/*") if not path.suffix and path.stat().st_size)


def write_corrupt_copy(library, section, directory, step=997):
    data = bytearray(library.read_bytes())
    (header,) = elf.parse(memoryview(bytes(data))).find_sections(section)
    for position in range(header.offset + header.size // 8, header.offset + header.size * 7 // 8, step):
        data[position] ^= 1
    return write_tree(directory, {"corrupt.so": bytes(data)}) / "corrupt.so"
