"""What the OCI index and Docker's manifest.json have in common: an image is a config and a list of layers."""

from typing import NamedTuple

from multidiff.packages.image.blobs import Document, ImageBlob

MAX_MANIFEST_COUNT = 4096
MAX_LAYER_COUNT = 1024
"""For one image. Overlay file systems take at most 500."""


class ImageKey(NamedTuple):
    """Identifies an image by the paths of its blobs."""

    config_path: str
    layer_paths: tuple[str | None, ...]
    """The lowest layer comes first. A foreign layer, which is downloaded from elsewhere, is None and never changes."""

    @property
    def blob_paths(self) -> list[str]:
        return [self.config_path, *filter(None, self.layer_paths)]


class NewLayer(NamedTuple):
    blob: ImageBlob
    old_diff_id: str
    diff_id: str
    """The digest of the uncompressed tar archive."""


class NewImage(NamedTuple):
    old_id: str
    """The SHA-256 digest of the old config."""
    config: ImageBlob
    layers: dict[int, NewLayer]
    """The layers that changed, by index."""


# They describe the old bytes: the tables of contents for lazy pulling, and the uncompressed size or digest.
_STALE_ANNOTATION_PREFIXES = (
    *("io.github.containers.zstd-chunked.", "io.containers.zstd-chunked."),
    *("io.containers.estargz.", "containerd.io/snapshot/stargz/", "containerd.io/uncompressed"),
)


def update_descriptor(descriptor: Document, blob: ImageBlob) -> Document:
    """Return `descriptor` for the new `blob`, without the fields that describe or locate the old one."""
    updated = {key: value for key, value in descriptor.items() if key not in ("data", "urls")}
    if isinstance(annotations := updated.get("annotations"), dict):
        updated["annotations"] = {
            key: value for key, value in annotations.items() if not key.startswith(_STALE_ANNOTATION_PREFIXES)
        }
    return updated | {"digest": blob.digest, "size": blob.size}
