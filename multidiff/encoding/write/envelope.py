"""Builds the envelope: the copies of the header and index that precede and follow an archive's blocks."""

import hashlib
import struct
import zlib

from multidiff.core.codecs.instructions.records import THREE_PASS
from multidiff.core.storage.envelope import MAGIC
from multidiff.runtime.codec_table import Codec
from multidiff.runtime.ranges import Bytes
from multidiff.runtime.schema import FORMAT_VERSION

_SINGLE_PASS_VERSION = 2


def select_format_version(features: int, model_kind: int) -> int:
    """Return the lowest version that describes the archive, so that earlier releases read it if they can."""
    has_three_pass_script = features & (1 << Codec.INSTRUCTIONS) and model_kind == THREE_PASS
    return FORMAT_VERSION if has_three_pass_script else _SINGLE_PASS_VERSION


def build_envelope(stored_index: bytes, features: int, version: int = FORMAT_VERSION) -> tuple[bytes, bytes]:
    """Return the bytes that precede the blocks, and the bytes that follow them."""
    fields = struct.pack("<8sIIQqq", MAGIC, version, features, len(stored_index), *compute_digest(stored_index))
    header = fields + struct.pack("<I", zlib.crc32(fields))
    return header + stored_index, stored_index + header


def compute_digest(data: Bytes) -> tuple[int, int]:
    """Return the first 128 bits of the SHA-256 of `data`, as two signed 64-bit words."""
    low, high = struct.unpack_from("<qq", hashlib.sha256(data).digest())
    return low, high
