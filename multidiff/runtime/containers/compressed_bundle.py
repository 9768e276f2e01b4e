"""Compressed offload bundles (CCOB), versions 1 to 3: a header and one compressed bundle."""

import struct
from typing import NamedTuple, cast

from ..errors import require
from ..lazy import import_lock
from ..ranges import Bytes
from . import bundle
from .compression import compress, decompress_prefix
from .model import Compression, Container, ContainerKind, ContainerMetadata
from .parts import Part, Payloads

MAGIC = b"CCOB"
ALIGNMENT = bundle.ALIGNMENT
_PREFIX = struct.Struct("<4sHH")
_SIZES = {1: struct.Struct("<I"), 2: struct.Struct("<II"), 3: struct.Struct("<QQ")}
_HASH_SIZE = 8
MAX_HEADER_SIZE = _PREFIX.size + _SIZES[3].size + _HASH_SIZE
_COMPRESSIONS = (Compression.ZLIB, Compression.ZSTD)


class Header(NamedTuple):
    version: int
    compression: Compression
    size: int
    total_size: int | None
    """Version 1 does not record it."""
    inner_size: int


def read_header(data: Bytes) -> Header:
    require(len(data) >= _PREFIX.size, f"compressed bundle: the header is truncated at {len(data)} bytes")
    _, version, method = _PREFIX.unpack_from(data)
    is_supported = version in _SIZES and method < len(_COMPRESSIONS)
    require(is_supported, f"compressed bundle: unsupported version {version} or method {method}")
    size = _PREFIX.size + _SIZES[version].size + _HASH_SIZE
    require(len(data) >= size, f"compressed bundle: the header is truncated at {len(data)} of {size} bytes")
    sizes = _SIZES[version].unpack_from(data, _PREFIX.size)
    return Header(version, _COMPRESSIONS[method], size, sizes[0] if version > 1 else None, sizes[-1])


def _decompress_bundle(data: Bytes) -> tuple[bytes, int]:
    header = read_header(data)
    require(
        (header.total_size or 0) <= len(data),
        f"compressed bundle: truncated at {len(data)} of {header.total_size} bytes",
    )
    inner, consumed_size = decompress_prefix(
        header.compression, memoryview(data)[header.size : header.total_size], header.inner_size
    )
    return inner, header.total_size or header.size + consumed_size


def decompress_inner_bundle(data: Bytes) -> bytes:
    """Decompress the compressed bundle at the start of `data`."""
    return _decompress_bundle(data)[0]


def parse(data: memoryview, offset: int) -> Container:
    inner, size = _decompress_bundle(data[offset:])
    entries, _ = bundle.parse_table(memoryview(inner), len(inner))
    return Container(ContainerKind.COMPRESSED_BUNDLE, offset, size, len(inner), entries)


def rebuild(metadata: ContainerMetadata, payloads: Payloads, strong: bool) -> list[Part]:
    with import_lock:
        import hashlib
    header = read_header(metadata.trailer)
    inner = b"".join(cast(list[bytes], bundle.rebuild(metadata, payloads, strong)))
    body = compress(header.compression, inner, strong)
    sizes = (header.size + len(body), len(inner)) if header.version > 1 else (len(inner),)
    require(
        header.version == 3 or max(sizes) < (1 << 32),
        f"compressed bundle: size {max(sizes)} overflows a version {header.version} header",
    )
    digest = hashlib.md5(inner, usedforsecurity=False).digest()[:_HASH_SIZE]
    return [metadata.trailer[: _PREFIX.size], _SIZES[header.version].pack(*sizes), digest, body]
