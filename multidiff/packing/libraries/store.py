"""Writes a store: the compiled stub as a shared library, with the archive and the manifest of all its members."""

import hashlib
import posixpath
import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from multidiff.packing.host import Unpackable
from multidiff.packing.libraries import conda_prefix, self_check
from multidiff.packing.libraries.archiving import WrittenArchive, archive_containers, split_progress
from multidiff.packing.libraries.member import StoreLink, write_member
from multidiff.packing.libraries.packable import Packable
from multidiff.packing.manifest.writer import DESCRIPTORS_SIZE, ManifestWriter, build_library_spec
from multidiff.packing.settings import Settings
from multidiff.packing.stubs.selection import select_stub
from multidiff.packing.stubs.stub import Stub
from multidiff.runtime import packed, stores
from multidiff.runtime.errors import Malformed
from multidiff.runtime.formats import elf
from multidiff.runtime.formats.dynamic import parse_linkage
from multidiff.runtime.hosts.edits import Edits, Extent, create_edits
from multidiff.runtime.hosts.elf.relinking import NewSection, NewSegment, Relinker
from multidiff.runtime.hosts.linked import Patch
from multidiff.runtime.ranges import Range, align_up, map_file
from multidiff.runtime.reader import Reader

_DEFAULT_DIRECTORY, _AUDITWHEEL_SUFFIX = "multidiff.libs", ".libs"
_ALIGNMENT = 64
_MODE = 0o755


class WrittenStore(NamedTuple):
    relative_path: str
    path: Path
    members: list[Path]
    closed_sizes: list[int]
    """For each member, the size of the code that is stored in vendor-compressed form."""


def write_store(members: Sequence[Packable], scratch_directory: Path, settings: Settings) -> WrittenStore:
    """Write and check the store and its members, in the empty `scratch_directory`. Raises Unpackable."""
    output = scratch_directory / "store"
    outputs = [scratch_directory / str(index) for index in range(len(members))]
    archiving, checking = split_progress(settings)
    archive = archive_containers(
        [(member.file_in_store, member.host.containers) for member in members], scratch_directory / "archive", archiving
    )
    try:
        relative_path = _link_store(members, archive, output, outputs, checking)
    except Malformed as cause:
        raise Unpackable(str(cause)) from cause
    archive.path.unlink()
    output.chmod(_get_store_mode(members))
    return WrittenStore(relative_path, output, outputs, archive.closed_sizes)


def _get_store_mode(members: Sequence[Packable]) -> int:
    """The store holds every member's code, so it is no more readable than the most private member."""
    mode = _MODE
    for member in members:
        read_bits = member.file.mode & 0o444
        mode &= read_bits | read_bits >> 2 | 0o700
    return mode


def _link_store(
    members: Sequence[Packable], archive: WrittenArchive, output: Path, outputs: Sequence[Path], settings: Settings
) -> str:
    with Reader(archive.path) as reader:
        stub = select_stub(members[0].host.file, settings.effort, reader.index.usage.codec)
        first_indices = accumulate((len(member.host.containers) for member in members), initial=0)
        planned = [
            build_library_spec(member.file.name, member.host, reader.index, first_index)
            for member, first_index in zip(members, first_indices, strict=False)
        ]
    with stub.path.open("rb") as compiled, archive.path.open("rb") as stored, output.open("x+b") as written:
        manifest_writer = ManifestWriter(planned, stub, archive)
        image = elf.parse(memoryview(compiled.read()))
        assert image
        key, directory = _compute_key(members, manifest_writer, image), _choose_directory(members)
        code = Extent.from_file(compiled)
        relinker = Relinker(image, code, vacated=[], holes=[], added_segments=1)
        contents = Extent.from_file(stored)
        # The members need the manifest's address, and the table after the manifest needs their undo records. The
        # table's size does not affect that address, so a trial layout gives it.
        trial_relinker = Relinker(image, code, vacated=[], holes=[], added_segments=1)
        store_link = StoreLink(
            key, directory, _add_sections(trial_relinker, stub, manifest_writer, contents, b"\0") - stub.entry
        )
        records = [
            write_member(members[member_index], planned[member_index], member_index, store_link, outputs[member_index])
            for member_index in range(len(members))
        ]
        address = _add_sections(relinker, stub, manifest_writer, contents, _build_members_table(records, directory))
        assert address == stub.entry + store_link.manifest_offset
        # strip would zero the padding between sections of code, which the loader's checksum covers.
        relinker.patches += [
            *_patch_names(image, stub, key),
            (image.get_file_offset(stub.code.address) or 0, stub.code.contents),
        ]
        relinker.finish().write_into(written)
        data = map_file(written.fileno())
    conda_prefix.check_added_sections(data)
    self_check.check_code(planned, data, settings.threads, settings.progress)
    return posixpath.join(directory, stores.format_store_name(key))


def _compute_key(members: Sequence[Packable], manifest_writer: ManifestWriter, stub_image: elf.Elf) -> str:
    """Hash all that the store and its members hold, since a process loads only one library of each soname."""
    digest = hashlib.sha256(manifest_writer.identity)
    for data in (stub_image.data, *(member.host.file.data for member in members)):
        digest.update(hashlib.sha256(data).digest())
    return digest.hexdigest()[: stores.KEY_DIGITS]


def _choose_directory(members: Sequence[Packable]) -> str:
    """Use auditwheel's `.libs` directory if all members search it, else a new one that exposes no other library."""
    search_directories = set.intersection(*(set(_list_search_directories(member)) for member in members))
    if vendored_directories := sorted(
        path for path in search_directories if path.endswith(_AUDITWHEEL_SUFFIX) and not path.startswith("..")
    ):
        return vendored_directories[0]
    common_directory = posixpath.commonpath([posixpath.dirname(member.library.relative_path) for member in members])
    return posixpath.join(common_directory, _DEFAULT_DIRECTORY)


def _list_search_directories(member: Packable) -> Iterator[str]:
    member_directory = posixpath.dirname(member.library.relative_path) or "."
    for path in parse_linkage(member.host.file.data).search_paths:
        if path.partition("/")[0] == "$ORIGIN" and path.count("$") == 1:
            yield posixpath.normpath(member_directory + path.removeprefix("$ORIGIN"))


def _build_members_table(records: Sequence[bytes], directory: str) -> bytes:
    sizes = (stores.RECORD_SIZE.pack(len(record)) for record in records)
    header = stores.MEMBERS_HEADER.pack(len(records), directory.count("/") + 1)
    return b"".join([header, *sizes, zlib.compress(b"".join(records), zlib.Z_BEST_COMPRESSION)])


def _add_sections(
    relinker: Relinker, stub: Stub, manifest_writer: ManifestWriter, archive: Extent, members_table: bytes
) -> int:
    """Return the manifest's address. An empty descriptor precedes it, as a real one does in a packed file."""
    descriptor_start = align_up(archive.byte_range.size, _ALIGNMENT)
    manifest = Edits(DESCRIPTORS_SIZE + manifest_writer.size)
    sections = [
        NewSection(packed.ARCHIVE_SECTION, 0, create_edits(archive)),
        NewSection(packed.MANIFEST_SECTION, descriptor_start, manifest),
        NewSection(stores.MEMBERS_SECTION, descriptor_start + manifest.size, create_edits(members_table)),
    ]
    base = relinker.add_segments([NewSegment(elf.PF_R, sections)], _ALIGNMENT)
    address = base + descriptor_start + DESCRIPTORS_SIZE
    manifest.writes.append(
        (DESCRIPTORS_SIZE, manifest_writer.serialize(address, 0, Range(base, archive.byte_range.size), stub.code))
    )
    return address


def _patch_names(image: elf.Elf, stub: Stub, key: str) -> Iterator[Patch]:
    """Patch the soname and the symbol's name. They are separate strings, since patchelf overwrites an old soname."""
    (strings,), (table,) = image.find_sections(".dynstr"), image.find_sections(".dynsym")
    soname = next(entry.value for entry in image.read_dynamic_entries() if entry.tag == elf.DT_SONAME)
    name, symbol = stores.format_store_name(key).encode(), stores.format_store_symbol(key).encode()
    assert bytes(image.read_section(strings)).startswith(stores.NAMES_PLACEHOLDER.encode(), soname)
    yield strings.offset + soname, name + b"\0" + symbol
    (index,) = (i for i, row in enumerate(image.read_symbols(table)) if row.section and row.value == stub.entry)
    yield table.offset + index * elf.SYMBOL_ROW.size, struct.pack("<I", soname + len(name) + 1)
    yield from _patch_hash_tables(image, index, symbol)


def _patch_hash_tables(image: elf.Elf, index: int, symbol: bytes) -> Iterator[Patch]:
    """Patch the hash tables. The symbol is the only export, so every bucket may refer to it."""
    symbol_hash = 5381  # `.gnu.hash` uses Bernstein's hash.
    for byte in symbol:
        symbol_hash = (symbol_hash * 33 + byte) & 0xFFFFFFFF
    for table in image.find_sections(".gnu.hash"):
        bucket_count, _, word_count, shift = struct.unpack_from("<4I", image.data, table.offset)
        bloom = struct.pack("<Q", 1 << symbol_hash % 64 | 1 << (symbol_hash >> shift) % 64) * word_count
        yield table.offset + 16, bloom + struct.pack("<I", index) * bucket_count + struct.pack("<I", symbol_hash | 1)
    for table in image.find_sections(".hash"):
        bucket_count, chain_count = struct.unpack_from("<2I", image.data, table.offset)
        yield table.offset + 8, struct.pack("<I", index) * bucket_count + bytes(4 * chain_count)
