"""The compression that vendors apply to device code."""

from .. import core, kernels, limits
from ..lazy import import_lock
from ..ranges import Bytes
from .model import Compression, Predictor, Slot

# In the worst case, compression adds one byte per BYTES_PER_ADDED input bytes, plus MOST_OVERHEAD bytes.
BYTES_PER_OVERHEAD_BYTE, MAX_FIXED_OVERHEAD = 255, 64
# The fast and the strong predictor for each compression format.
_PREDICTORS = {
    Compression.ZSTD: (Predictor.ZSTD_3_DISTANT, Predictor.ZSTD_19),
    Compression.LZ4: (Predictor.LZ4_TABLES, Predictor.LZ4_CHAINS),
}


def decompress_prefix(compression: Compression, stored: Bytes, size: int) -> tuple[bytes, int]:
    """Decompress the start of `stored` to exactly `size` bytes, or raise Malformed. Also returns the bytes consumed."""
    kernels.check_expansion(compression, len(stored), min(size, limits.MAX_UNPACKED_SIZE + 1))
    content = core.allocate_bytes(size)
    return content, kernels.convert_payload(False, compression, stored, content)


def decompress(compression: Compression, stored: Bytes, size: int) -> bytes:
    return decompress_prefix(compression, stored, size)[0]


def extract_slot_code(slot: Slot, stored: Bytes) -> list[memoryview]:
    """Return the code of each entry of `slot`, given the slot's `stored` bytes."""
    code = memoryview(decompress(slot.compression, stored, slot.size) if slot.compression else stored)
    return [code[entry_range.start : entry_range.end] for entry_range in slot.code_ranges]


def compress(compression: Compression, content: bytes, strong: bool) -> bytes:
    """Compress with the codec that the input used, because older drivers refuse newer ones."""
    if compression == Compression.ZLIB:
        with import_lock:
            import zlib
        return zlib.compress(content, 9 if strong else 3)
    buffer = core.allocate_bytes(len(content) + len(content) // BYTES_PER_OVERHEAD_BYTE + MAX_FIXED_OVERHEAD)
    return buffer[: kernels.convert_payload(True, _PREDICTORS[compression][strong], content, buffer)]


def apply_recipe(recipe: bytes, content: bytes, size: int) -> bytes:
    """Return the exact `size` bytes that the vendor's compressor produced from `content`."""
    stored = core.allocate_bytes(size)
    kernels.rebuild_payload(recipe, content, stored)
    return stored
