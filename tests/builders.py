"""Builds containers and host files from their published layouts, independently of multidiff's own code."""

import hashlib
import struct
import zlib
from pathlib import Path

import lz4.block
import msgpack
import zstandard

ROOT = Path(__file__).resolve().parent.parent
SAMPLE, FIXTURES = ROOT / "corpora" / "sample", ROOT / "corpora" / "fixtures"
HOST_ID = "host-x86_64-unknown-linux-gnu-"
CUBIN, PTX, LTO = 2, 1, 8
LZ4, ZSTD, SCRAMBLED, SUFFIX_F = 0x2000, 0x8000, 0x10000, 0x200000
CONCATENATED = 0x100


def read_hsaco(gpu):
    return (SAMPLE / "amdgpu" / f"kernels-{gpu}.hsaco").read_bytes()


def read_cubin(capability):
    return (SAMPLE / "nvidia" / f"kernels-sm_{capability}.cubin").read_bytes()


def replace_elf_flags(code, flags):
    """Return the AMDGPU code object `code` with its `e_flags` replaced by `flags`."""
    return code[:48] + struct.pack("<I", flags) + code[52:]


def pad_bytes(data, alignment):
    return data + bytes(-len(data) % alignment)


def format_hip_id(target):
    return f"hipv4-amdgcn-amd-amdhsa--{target}"


def build_bundle(entries, alignment=4096):
    """`entries` maps IDs to payloads. An empty host entry comes first, as clang writes it."""
    entries = {HOST_ID: b"", **entries}
    table, body = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(entries)), b""
    table_size = len(table) + sum(24 + len(name) for name in entries)
    for name, payload in entries.items():
        body += bytes(-(table_size + len(body)) % alignment)
        table += struct.pack("<QQQ", table_size + len(body), len(payload), len(name)) + name.encode()
        body += payload
    return table + body


def build_hip_bundle(payloads, alignment=4096):
    return build_bundle({format_hip_id(target): payload for target, payload in payloads.items()}, alignment)


def build_compressed_bundle(inner, version=3, method="zstd", level=3, claimed_size=None):
    body = zlib.compress(inner, 9) if method == "zlib" else zstandard.compress(inner, level)
    size = len(inner) if claimed_size is None else claimed_size
    sizes = {1: struct.pack("<I", size % 2**32), 2: struct.pack("<II", 24 + len(body), size % 2**32)}
    sizes = sizes.get(version) or struct.pack("<QQ", 32 + len(body), size)
    return b"CCOB" + struct.pack("<HH", version, method == "zstd") + sizes + hashlib.md5(inner).digest()[:8] + body


def build_fatbin_entry(capability, payload, kind=CUBIN, flags=0, level=3, stored=None, claimed_size=None):
    if stored is None and flags & ZSTD:
        stored = zstandard.compress(payload, level)
    elif stored is None and flags & LZ4:
        stored = lz4.block.compress(payload, mode="high_compression", compression=12, store_size=False)
    body = pad_bytes(payload if stored is None else stored, 8)
    compressed_size, decompressed_size = (0, 0) if stored is None else (len(stored), claimed_size or len(payload))
    fields = (
        kind,
        0x101,
        64,
        len(body),
        compressed_size,
        0,
        8,
        1,
        capability,
        0,
        0,
        flags | 0x11,
        0,
        decompressed_size,
    )
    return struct.pack("<HHIQIIHHIIIQQQ", *fields) + body


def build_concatenated_entry(code, flags=ZSTD, level=5, gap=b""):
    """Build the fatbin entry in which `nvcc --concat` compresses several cubins together."""
    table, offset = b"", 0
    for sm, cubin_code in code.items():
        header = build_fatbin_entry(sm, cubin_code)[:64]
        table, offset = table + header[:4] + struct.pack("<I", offset) + header[8:], offset + len(cubin_code + gap)
    entry = build_fatbin_entry(
        0, b"".join(cubin_code + gap for cubin_code in code.values()), CONCATENATED, flags, level
    )
    table = struct.pack("<II", len(code), 8 + len(table)) + table
    sizes = struct.pack("<I", 64 + len(table))
    return entry[:4] + sizes + entry[8:20] + struct.pack("<I", 64) + entry[24:64] + table + entry[64:]


def build_fatbin(*entries):
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, sum(map(len, entries))) + b"".join(entries)


def parse_fatbin(data):
    """Return the capability, flags and decompressed payload of each entry of the fatbin at the start of `data`."""
    magic, _, position, size = struct.unpack_from("<IHHQ", data)
    assert magic == 0xBA55ED50
    entries, end = [], position + size
    while position < end:
        _, _, header, padded, compressed_size, capability, flags, decompressed_size = struct.unpack_from(
            "<HHIQI8xI8xQ8xQ", data, position
        )
        payload = data[position + header :][: compressed_size or padded]
        if flags & ZSTD:
            payload = zstandard.decompress(payload)
        elif flags & LZ4:
            payload = lz4.block.decompress(payload, uncompressed_size=decompressed_size)
        entries.append((capability, flags & ~0x11, payload))
        position += header + padded
    return entries


def parse_bundle(data):
    """Return the payloads, by ID, of the plain or compressed bundle at the start of `data`."""
    if data.startswith(b"CCOB"):
        version, method = struct.unpack_from("<HH", data, 4)
        header = {1: 20, 2: 24, 3: 32}[version]
        stream = zstandard.ZstdDecompressor().decompressobj() if method else zlib.decompressobj()
        inner = stream.decompress(data[header:])
        assert hashlib.md5(inner).digest()[:8] == data[header - 8 : header]
        data = inner
    assert data.startswith(b"__CLANG_OFFLOAD_BUNDLE__")
    payloads, position = {}, 32
    for _ in range(struct.unpack_from("<Q", data, 24)[0]):
        offset, size, name_size = struct.unpack_from("<QQQ", data, position)
        payloads[data[position + 24 :][:name_size].decode()] = data[offset : offset + size]
        position += 24 + name_size
    return payloads


KPACK_METADATA = {"weight": -1.5, "hash": b"\0\1", "tuned": None}


def build_kpack(kernels, compressed=True):
    """`kernels` maps (binary, architecture) to code."""
    contents = {}
    for ordinal, ((binary, gpu), code) in enumerate(kernels.items()):
        row = {"type": "hsaco", "ordinal": ordinal, "original_size": len(code), "metadata": KPACK_METADATA}
        contents.setdefault(binary, {})[gpu] = row
    table = {"format_version": 1, "gfx_arches": sorted({gpu for _, gpu in kernels}), "toc": contents}
    if compressed:
        frames = [zstandard.compress(code, 3) for code in kernels.values()]
        body = struct.pack("<I", len(frames)) + b"".join(struct.pack("<I", len(frame)) + frame for frame in frames)
        table |= {"compression_scheme": "zstd-per-kernel", "zstd_offset": 64, "zstd_size": len(body)}
    else:
        body = b""
        table |= {"compression_scheme": "none", "blobs": []}
        for code in kernels.values():
            table["blobs"].append({"offset": 64 + len(body), "size": len(code)})
            body += code
    return pad_bytes(b"KPAK" + struct.pack("<IQ", 1, 64 + len(body)), 64) + body + msgpack.packb(table)


def build_universal(slices):
    """`slices` maps Mach-O CPU types to files."""
    table, body = struct.pack(">II", 0xCAFEBABE, len(slices)), b""
    for cpu, contents in slices.items():
        body = pad_bytes(body, 4096)
        table += struct.pack(">5I", cpu, 0, 4096 + len(body), len(contents), 12)
        body += contents
    return pad_bytes(table, 4096) + body


def build_elf(sections, machine=62, flags=0):
    """Build an ELF object from (name, type, flags, contents) tuples. Integer contents alias that section."""
    names = b"\0" + b"".join(name.encode() + b"\0" for name, *_ in sections) + b".shstrtab\0"
    body, headers, section_ranges = bytes(64), [bytes(64)], []
    for name, kind, section_flags, contents in [*sections, (".shstrtab", 3, 0, names)]:
        if isinstance(contents, int):
            section_ranges.append(section_ranges[contents])
        else:
            body = pad_bytes(body, 8)
            section_ranges.append((len(body), len(contents)))
            body += contents
        name_offset = names.index(b"\0" + name.encode() + b"\0") + 1
        headers.append(struct.pack("<IIQQQQIIQQ", name_offset, kind, section_flags, 0, *section_ranges[-1], 0, 0, 8, 0))
    body = pad_bytes(body, 8)
    fields = (1, machine, 1, 0, 0, len(body), flags, 64, 0, 0, 64, len(headers), len(headers) - 1)
    return b"\x7fELF\x02\x01\x01" + bytes(9) + struct.pack("<HHIQQQIHHHHHH", *fields) + body[64:] + b"".join(headers)


def write_tree(root, files):
    for name, contents in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, str):
            (root / name).symlink_to(contents)
        else:
            (root / name).write_bytes(contents)
    return root


def read_tree(root):
    """Map each relative path under `root` to the file's bytes, or to the symlink's destination."""
    paths = (path for path in root.rglob("*") if path.is_symlink() or path.is_file())
    return {
        path.relative_to(root).as_posix(): str(path.readlink()) if path.is_symlink() else path.read_bytes()
        for path in paths
    }
