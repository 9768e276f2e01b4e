"""The fuzz target for damaged wheels, zip files, tar files and conda packages.

`pack` and `thin` share the code that reads and writes packages, so only the faster `thin` is fuzzed.
"""

import functools
import io
import stat
import tarfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import multidiff
from multidiff.packages.metadata.file_lists import is_metadata_path
from multidiff.packages.tar_headers import normalize_member_name
from scripts.fuzzing import samples
from scripts.fuzzing.cases import Case, MutableTable
from scripts.fuzzing.rewriters import run_operation, write_guarded_input
from scripts.fuzzing.tables import find_zip_tables
from tests.packages import archives
from tests.wheels import RECORD, WHEEL_NAME, add_wheel_metadata

_TAR_FIELDS = ((0, 16), (100, 24), (124, 12), (156, 1), (157, 16), (257, 8), (345, 8), (386, 110))
"""The offset and size of the name, mode and owner, size, type, link name, magic, prefix and sparse map."""
_CHECKSUM_FIELD = slice(148, 156)
_CONDA_LISTS = ("info/paths.json", "info/files", "info/has_prefix")


@functools.cache
def _create_files() -> dict[str, bytes]:
    library = samples.build_original("ld").read_bytes()
    return add_wheel_metadata({"demo/a.so": library, "demo/b.so": library, "demo/\xe9.txt": b"text" * 9})


def _damage_bytes(case: Case, data: bytes) -> bytes:
    return case.apply_edits(data, [MutableTable(0, len(data), 16, 2)])


def _damage_file(case: Case, files: Mapping[str, bytes], name: str) -> dict[str, bytes]:
    return {**files, name: _damage_bytes(case, files[name])}


def _build_zip(files: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = (stat.S_IFLNK | 0o777 if name.endswith("link") else stat.S_IFREG | 0o644) << 16
            archive.writestr(info, data, zipfile.ZIP_DEFLATED, 1)
    return stream.getvalue()


def _create_zip(case: Case) -> bytes:
    if case.rng.random() < 0.15:
        return _build_zip(_damage_file(case, _create_files(), RECORD))
    data = _build_zip({**_create_files(), "demo/link": b"a.so"})
    return case.apply_edits(data, find_zip_tables(data))


def _create_plain_tar(case: Case) -> bytes:
    """Most cases get valid checksums, or no edit would reach the code after the header parser."""
    members = [
        archives.create_member("demo", type=tarfile.DIRTYPE),
        *archives.create_members(_create_files()),
        archives.create_link("demo/" + "hard" * 30, "demo/a.so", tarfile.LNKTYPE),
        archives.create_link("demo/link", "a.so"),
    ]
    data = archives.build_tar(members, format=case.rng.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]))
    offsets, tables = [], []
    for info, _ in archives.read_tar(data):
        offsets += {info.offset, info.offset_data - tarfile.BLOCKSIZE}
        if info.offset + tarfile.BLOCKSIZE < info.offset_data:
            tables.append(MutableTable(info.offset + tarfile.BLOCKSIZE, 32, word_size=2))
    tables += (MutableTable(offset + start, size, word_size=1) for offset in offsets for start, size in _TAR_FIELDS)
    damaged = bytearray(case.apply_edits(data, tables))
    for offset in offsets if case.rng.random() < 0.9 else ():
        block = damaged[offset : offset + tarfile.BLOCKSIZE]
        if len(block) == tarfile.BLOCKSIZE:
            block[_CHECKSUM_FIELD] = b" " * 8
            block[_CHECKSUM_FIELD] = b"%06o\0 " % sum(block)
            damaged[offset : offset + tarfile.BLOCKSIZE] = block
    return bytes(damaged)


def _create_compressed_tar(case: Case) -> bytes:
    return _damage_bytes(case, _compress_sample(case.rng.choice(list(archives.COMPRESSORS)[1:])))


@functools.cache
def _compress_sample(suffix: str) -> bytes:
    return archives.COMPRESSORS[suffix](archives.build_tar(archives.create_members(_create_files())))


def _create_conda(case: Case) -> bytes:
    info = archives.create_conda_info(_create_files(), {"demo/link": "a.so"}, {"demo/a.so": "/placeholder"})
    payload, part = archives.build_tar(archives.create_members(_create_files())), case.rng.randrange(3)
    if part == 0:
        info = _damage_file(case, info, case.rng.choice(_CONDA_LISTS))
    elif part == 1:
        payload = _create_plain_tar(case)
    data = archives.build_conda(archives.build_tar(archives.create_members(info)), payload)
    return case.apply_edits(data, find_zip_tables(data)) if part == 2 else data


def _read_zip(path: Path) -> list[tuple[str, bytes]]:
    with zipfile.ZipFile(path) as archive:
        return [
            (
                info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437").decode(
                    errors="surrogateescape"
                ),
                b"" if info.is_dir() else archive.read(info),
            )
            for info in archive.infolist()
        ]


def _read_tars(path: Path) -> list[tuple[str, bytes]]:
    tars = archives.read_conda_components(path)
    return [(info.name, data) for tar in tars for info, data in archives.read_tar(tar)]


_FORMATS: tuple[tuple[str, Callable[[Case], bytes], Callable[[Path], list[tuple[str, bytes]]]], ...] = (
    (WHEEL_NAME, _create_zip, _read_zip),
    ("a.zip", _create_zip, _read_zip),
    ("a.tar", _create_plain_tar, _read_tars),
    ("a.tgz", _create_compressed_tar, _read_tars),
    ("a.conda", _create_conda, _read_tars),
)


def _thin_package(source: Path, read_members: Callable[[Path], list[tuple[str, bytes]]]) -> bool:
    output = source.with_name(f"thin-{source.name}")
    result = multidiff.thin(source, output, arch="9.0", allow_missing=True, threads=1)
    if not (thinned := {library.name for library in result.libraries if not library.reason}):
        assert output.read_bytes() == source.read_bytes(), f"the copy of the unchanged package {source} differs"
        return False
    before, after = read_members(source), read_members(output)
    assert [name for name, _ in before] == [name for name, _ in after], f"{output} has other members than {source}"
    may_change = {normalize_member_name(name) for name in thinned}
    for (name, old_data), (_, new_data) in zip(before, after, strict=True):
        is_rewritten = normalize_member_name(name.replace("\\", "/")) in may_change or name in thinned
        assert old_data == new_data or is_rewritten or is_metadata_path(name), f"{output}: {name} was modified"
    return True


def _inspect_package(source: Path, read_members: object) -> None:
    multidiff.inspect(source)


def _verify_package(source: Path, read_members: object) -> None:
    multidiff.verify(source, threads=1)


def fuzz_wheels(case: Case, directory: Path) -> str:
    name, create_input, read_members = case.rng.choice(_FORMATS)
    operation = case.rng.choice([_inspect_package, _verify_package, *[_thin_package] * 6])
    with write_guarded_input(directory / name, create_input(case)) as source:
        return f"{source.suffix} {run_operation(operation, source, read_members)}"
