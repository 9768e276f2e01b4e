"""Builds and reads tar files and conda packages, independently of the code under test."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import tarfile
import zipfile

import zstandard

COMPRESSORS = {
    ".tar": bytes,
    ".tar.gz": gzip.compress,
    ".tar.bz2": bz2.compress,
    ".tar.xz": lzma.compress,
    ".tar.zst": zstandard.ZstdCompressor(write_checksum=True).compress,
}
_DECOMPRESSORS = {
    b"\x1f\x8b": gzip.decompress,
    b"BZ": bz2.decompress,
    b"\xfd7": lzma.decompress,
    b"\x28\xb5": lambda data: zstandard.ZstdDecompressor().stream_reader(data).read(),
}
CONDA_STEM = "demo-1.0-0"


def create_member(name, data=b"", **attributes):
    info = tarfile.TarInfo(name)
    info.size, info.mtime, info.mode = len(data), 1_600_000_000, 0o755
    info.uid, info.gid, info.uname, info.gname = 1234, 56, "builder", "staff"
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, data


def create_link(name, target, link_type=tarfile.SYMTYPE):
    return create_member(name, type=link_type, linkname=target)


def create_members(files, prefix=""):
    return [create_member(prefix + name, data) for name, data in files.items()]


def build_tar(members, **options):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", **options) as archive:
        for info, data in members:
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def write_tar(path, members, **options):
    """The suffix of `path` selects the compression."""
    path.write_bytes(COMPRESSORS[path.name[path.name.rindex(".tar") :]](build_tar(members, **options)))
    return path


def decompress_data(data):
    return _DECOMPRESSORS.get(data[:2], bytes)(data)


def read_tar(data):
    """Return the header and the contents of each member, in order."""
    with tarfile.open(fileobj=io.BytesIO(decompress_data(data))) as archive:
        return [(info, archive.extractfile(info).read() if info.isreg() else b"") for info in archive]


def read_tar_files(data, prefix=""):
    return {info.name.removeprefix(prefix): contents for info, contents in read_tar(data) if info.isreg()}


def create_conda_info(files, links=None, placeholders=None):
    """Return the `info` files. `links` has targets in the link's directory, and `placeholders` is keyed by file."""
    links, placeholders, entries = links or {}, placeholders or {}, []
    for name in sorted([*files, *links]):
        data = files[f"{name.rpartition('/')[0]}/{links[name]}" if name in links else name]
        entry = {"_path": name, "path_type": "softlink" if name in links else "hardlink"}
        if name in placeholders:
            entry |= {"file_mode": "binary", "prefix_placeholder": placeholders[name]}
        entries.append(entry | {"sha256": hashlib.sha256(data).hexdigest(), "size_in_bytes": len(data)})
    index = {"name": "demo", "version": "1.0", "build": "0", "build_number": 0, "depends": [], "subdir": "linux-64"}
    return {
        "info/index.json": json.dumps(index).encode(),
        "info/files": "".join(f"{entry['_path']}\n" for entry in entries).encode(),
        "info/has_prefix": "".join(f"{prefix} binary {name}\n" for name, prefix in placeholders.items()).encode(),
        "info/paths.json": json.dumps({"paths": entries, "paths_version": 1}, indent=2).encode(),
    }


def build_conda(info_tar, payload_tar):
    """Return a `.conda` file with these uncompressed components."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo("metadata.json"), json.dumps({"conda_pkg_format_version": 2}))
        for kind, data in (("pkg", payload_tar), ("info", info_tar)):
            archive.writestr(zipfile.ZipInfo(f"{kind}-{CONDA_STEM}.tar.zst"), COMPRESSORS[".tar.zst"](data))
    return stream.getvalue()


def write_conda(directory, suffix, files, links=None, placeholders=None):
    path, info = directory / f"{CONDA_STEM}{suffix}", create_members(create_conda_info(files, links, placeholders))
    payload = [*create_members(files), *(create_link(*link) for link in (links or {}).items())]
    if suffix == ".conda":
        path.write_bytes(build_conda(build_tar(info), build_tar(payload)))
        return path
    return write_tar(path, info + payload)


def read_conda_components(path):
    """Return the uncompressed tar files of a conda package."""
    if path.suffix != ".conda":
        return [decompress_data(path.read_bytes())]
    with zipfile.ZipFile(path) as archive:
        assert all(info.compress_type == zipfile.ZIP_STORED for info in archive.infolist())
        return [decompress_data(archive.read(name)) for name in archive.namelist() if name.endswith(".zst")]


def read_conda_files(path):
    return {name: data for tar in read_conda_components(path) for name, data in read_tar_files(tar).items()}
