"""Builds container images, checks their digests, and unpacks them with the real skopeo and umoci."""

import gzip
import hashlib
import io
import json
import os
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

import zstandard

from tests.builders import read_tree, write_tree

INDEX_TYPE, MANIFEST_TYPE = "application/vnd.oci.image.index.v1+json", "application/vnd.oci.image.manifest.v1+json"
CONFIG_TYPE, LAYER_TYPE = "application/vnd.oci.image.config.v1+json", "application/vnd.oci.image.layer.v1.tar"
TAG_ANNOTATION = "org.opencontainers.image.ref.name"
DIRECTORY = None
_COMPRESSORS = {"": bytes, "+gzip": lambda data: gzip.compress(data, 1, mtime=0), "+zstd": zstandard.compress}


@dataclass(frozen=True)
class Symlink:
    target: str


@dataclass(frozen=True)
class HardLink:
    target: str


def build_layer(entries):
    """`entries` maps each name to bytes, `DIRECTORY`, a `Symlink` or a `HardLink`."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as layer:
        for name, value in entries.items():
            info = tarfile.TarInfo(name)
            info.mode, info.mtime = 0o755, 1_600_000_000
            if isinstance(value, bytes):
                info.size = len(value)
            elif value is DIRECTORY:
                info.type = tarfile.DIRTYPE
            else:
                info.type = tarfile.SYMTYPE if isinstance(value, Symlink) else tarfile.LNKTYPE
                info.linkname = value.target
            layer.addfile(info, io.BytesIO(value) if info.size else None)
    return output.getvalue()


def compute_digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def get_blob_path(descriptor):
    return f"blobs/{descriptor['digest'].replace(':', '/')}"


class LayoutBuilder:
    """Each `add_` method returns a descriptor."""

    def __init__(self):
        self.files = {"oci-layout": b'{"imageLayoutVersion":"1.0.0"}'}

    def add_blob(self, media_type, contents):
        data = contents if isinstance(contents, bytes) else json.dumps(contents, indent=1).encode()
        descriptor = {"mediaType": media_type, "digest": compute_digest(data), "size": len(data)}
        self.files[get_blob_path(descriptor)] = data
        return descriptor

    def add_manifest(self, config, layers, **fields):
        manifest = {"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": layers, **fields}
        return self.add_blob(MANIFEST_TYPE, manifest)

    def add_image(self, layers, compression="+gzip", architecture="amd64", layer_fields=()):
        archives = list(map(build_layer, layers))
        platform = {"architecture": architecture, "os": "linux"}
        rootfs = {"type": "layers", "diff_ids": list(map(compute_digest, archives))}
        config = self.add_blob(CONFIG_TYPE, platform | {"config": {"Cmd": ["/caf\u00e9"]}, "rootfs": rootfs})
        blobs = [self.add_blob(LAYER_TYPE + compression, _COMPRESSORS[compression](data)) for data in archives]
        return self.add_manifest(config, [blob | dict(layer_fields) for blob in blobs]) | {"platform": platform}

    def add_index(self, manifests):
        return self.add_blob(INDEX_TYPE, {"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": manifests})

    def write_layout(self, path, descriptors_by_tag):
        manifests = [value | {"annotations": {TAG_ANNOTATION: tag}} for tag, value in descriptors_by_tag.items()]
        self.files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": manifests}).encode()
        return write_tree(path, self.files)


def write_image(path, layers, **options):
    """Write a layout with one image, whose tag is `latest`."""
    builder = LayoutBuilder()
    return builder.write_layout(path, {"latest": builder.add_image(layers, **options)})


def read_outer_files(path):
    """Return the files of a layout directory or of a tar archive, in which links are followed."""
    if path.is_dir():
        return read_tree(path)
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if not member.isdir()}


def read_document(files, descriptor):
    return json.loads(files[get_blob_path(descriptor)])


def read_layer_digests(path, index=0):
    files = read_outer_files(path)
    manifest = read_document(files, json.loads(files["index.json"])["manifests"][index])
    return [layer["digest"] for layer in manifest["layers"]]


def assert_layout_is_valid(path):
    """Every descriptor matches its blob, and every blob is in use."""
    files = read_outer_files(path)
    pending, used_paths = json.loads(files["index.json"])["manifests"], set()
    for descriptor in pending:
        data = files[get_blob_path(descriptor)]
        assert (compute_digest(data), len(data)) == (descriptor["digest"], descriptor["size"])
        used_paths.add(get_blob_path(descriptor))
        if descriptor["mediaType"] == INDEX_TYPE:
            pending += json.loads(data)["manifests"]
        elif descriptor["mediaType"] == MANIFEST_TYPE:
            pending += [json.loads(data)["config"], *json.loads(data)["layers"]]
    assert used_paths == {name for name in files if name.startswith("blobs/")}


def copy_image(tool, source, destination, *options):
    tool("skopeo", "copy", "--quiet", *options, source, destination)


def unpack_image(tool, layout, tag="latest"):
    """Return the root file system. umoci checks every digest and diff ID."""
    bundle = Path(tempfile.mkdtemp(dir=layout.parent), "bundle")
    tool("umoci", "unpack", "--rootless", "--image", f"{layout}:{tag}", bundle)
    return bundle / "rootfs"


def convert_and_unpack(tool, reference, directory):
    """Return the root file system of any skopeo `reference`. It is decompressed first, as umoci may lack zstd."""
    directory = Path(tempfile.mkdtemp(dir=directory))
    copy_image(tool, reference, f"dir:{directory}/plain", "--dest-decompress")
    copy_image(tool, f"dir:{directory}/plain", f"oci:{directory}/layout:latest")
    return unpack_image(tool, directory / "layout")


def read_file_system(root):
    """Return what `build_layer` takes. Of a file's hard links, the first in sorted order has the contents."""
    entries, first_names = {}, {}
    for directory, directory_names, file_names in sorted(os.walk(root)):
        for path in sorted(Path(directory, name) for name in (*directory_names, *file_names)):
            name = path.relative_to(root).as_posix()
            if path.is_symlink():
                entries[name] = Symlink(os.readlink(path))
            elif path.is_dir():
                entries[name] = DIRECTORY
            else:
                first_name = first_names.setdefault(path.stat().st_ino, name)
                entries[name] = path.read_bytes() if first_name == name else HardLink(first_name)
    return entries
