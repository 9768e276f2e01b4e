"""Reads and rewrites an OCI layout's `index.json`, with the nested indexes and the manifests that it leads to."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from multidiff.packages.image.blobs import (
    BlobReader,
    BlobWriter,
    Document,
    ImageBlob,
    get_blob_path,
    get_field,
    prefix_errors,
)
from multidiff.packages.image.model import MAX_MANIFEST_COUNT, ImageKey, NewImage, update_descriptor
from multidiff.runtime.errors import require

LAYOUT_PATH, INDEX_PATH = "oci-layout", "index.json"
_MAX_INDEX_DEPTH = 8
_INDEX_TYPES = ("application/vnd.oci.image.index.v1+json", "application/vnd.docker.distribution.manifest.list.v2+json")
_MANIFEST_TYPES = ("application/vnd.oci.image.manifest.v1+json", "application/vnd.docker.distribution.manifest.v2+json")
_CONFIG_TYPES = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")
_LAYER_TYPE_PREFIXES = ("application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs.")
_TAG_ANNOTATION = "org.opencontainers.image.ref.name"
_SUBJECT_ANNOTATIONS = ("vnd.docker.reference.digest", "io.containerd.manifest.subject")
_CONFIG_ANNOTATION = "config.digest"
# Cosign, and clients of registries without the referrers API, tag an artifact with the digest of its subject.
_REFERRER_TAG = re.compile(r"(?:.*:)?sha256-([0-9a-f]{64})(?:\.\w+)?")


@dataclass(eq=False)
class _ImageManifest:
    """An index or an image manifest. `document` is empty if its blob is absent or has an unknown media type."""

    path: str
    document: Document = field(default_factory=dict)
    children: list["_ImageManifest"] = field(default_factory=list)
    """Parallel to an index's `manifests`."""
    blob_paths: list[str] = field(default_factory=list)
    image: ImageKey | None = None
    has_images: bool = False
    subject_paths: set[str] = field(default_factory=set)
    """The manifests that it attests or signs."""


class OciIndex:
    def __init__(self, blobs: BlobReader) -> None:
        self._blobs = blobs
        self._manifests: dict[str, _ImageManifest] = {}
        self._descriptor_count = 0
        self._missing_paths: list[str] = []
        self.names: dict[ImageKey, str] = {}
        """The first tag of each image, or an empty string."""
        self._root = _ImageManifest(INDEX_PATH, blobs.read_document(INDEX_PATH))
        self._read_index(self._root, "", 0)
        if self._missing_paths and not self.names:
            blobs.get_file(self._missing_paths[0])

    @property
    def blob_paths(self) -> set[str]:
        return {path for manifest in self._manifests.values() for path in (manifest.path, *manifest.blob_paths)}

    def rewrite(self, new_images: Mapping[ImageKey, NewImage], writer: BlobWriter) -> tuple[set[str], list[str]]:
        """Return the paths of the blobs that are still in use, and those of the dropped attestations and signatures."""
        rewriter = _IndexRewriter(self._find_stale_manifests(new_images), new_images, writer)
        writer.write_document(INDEX_PATH, rewriter.rewrite_index(self._root))
        return rewriter.used_paths, sorted(rewriter.dropped_paths)

    def _find_stale_manifests(self, new_images: Mapping[ImageKey, NewImage]) -> set[_ImageManifest]:
        """Return the manifests of `new_images`, and all that contain them or refer to them, transitively."""
        dependents = defaultdict(list)
        for manifest in self._manifests.values():
            for path in (*manifest.subject_paths, *(child.path for child in manifest.children)):
                dependents[path].append(manifest)
        stale = set()
        pending = [manifest for manifest in self._manifests.values() if manifest.image in new_images]
        while pending:
            stale.add(manifest := pending.pop())
            pending += dependents.pop(manifest.path, ())
        return stale

    def _read_index(self, index: _ImageManifest, name: str, depth: int) -> None:
        require(depth < _MAX_INDEX_DEPTH, f"indexes are nested more than {_MAX_INDEX_DEPTH} deep")
        with prefix_errors(index.path):
            descriptors = get_field(index.document, "manifests", list, [])
            annotations = [get_field(descriptor, "annotations", dict, {}) for descriptor in descriptors]
            tags = [get_field(values, _TAG_ANNOTATION, str, "") for values in annotations]
            paths = list(map(_get_descriptor_path, descriptors))
        self._descriptor_count += len(descriptors)
        require(self._descriptor_count <= MAX_MANIFEST_COUNT, f"it has more than {MAX_MANIFEST_COUNT} manifests")
        for descriptor, path, tag in zip(descriptors, paths, tags, strict=True):
            child = self._manifests.get(path) or self._read_manifest(descriptor, tag or name, depth)
            if not child.has_images:
                with prefix_errors(path):
                    child.subject_paths.update(map(get_blob_path, _list_subjects(descriptor, tag, child.document)))
            index.children.append(child)
            index.has_images |= child.has_images

    def _read_manifest(self, descriptor: Document, name: str, depth: int) -> _ImageManifest:
        manifest, media_type = _ImageManifest(_get_descriptor_path(descriptor)), descriptor.get("mediaType")
        self._manifests[manifest.path] = manifest
        if media_type in (*_INDEX_TYPES, *_MANIFEST_TYPES) and self._check_present(descriptor, depth):
            manifest.document = self._blobs.read_document(manifest.path)
            if media_type in _INDEX_TYPES:
                self._read_index(manifest, name, depth + 1)
            else:
                with prefix_errors(manifest.path):
                    self._read_image(manifest, name, depth)
        return manifest

    def _read_image(self, manifest: _ImageManifest, name: str, depth: int) -> None:
        """An artifact, such as an attestation, has the form of an image manifest but other media types."""
        config, layers = get_field(manifest.document, "config", dict), get_field(manifest.document, "layers", list, [])
        config_path, *layer_paths = manifest.blob_paths = list(map(_get_descriptor_path, (config, *layers)))
        layer_types = [get_field(layer, "mediaType", str, "") for layer in layers]
        has_only_file_systems = all(layer_type.startswith(_LAYER_TYPE_PREFIXES) for layer_type in layer_types)
        if config.get("mediaType") not in _CONFIG_TYPES or not layers or not has_only_file_systems:
            return
        manifest.has_images = True
        require(not any(layer_type.endswith("+encrypted") for layer_type in layer_types), "its layers are encrypted")
        if all(self._check_present(blob, depth) for blob in (config, *layers) if not _is_foreign_layer(blob)):
            paths = (
                None if _is_foreign_layer(layer) else path for layer, path in zip(layers, layer_paths, strict=True)
            )
            manifest.image = ImageKey(config_path, tuple(paths))
            self.names.setdefault(manifest.image, name)

    def _check_present(self, descriptor: Document, depth: int) -> bool:
        """A nested index may list platforms that were not pulled, so only at `depth` 0 is a missing blob an error."""
        path = _get_descriptor_path(descriptor)
        if depth and not self._blobs.find_path(path):
            self._missing_paths.append(path)
            return False
        size, expected_size = self._blobs.get_file(path).size, descriptor.get("size")
        require(size == expected_size, f"{path} is damaged: it has {size} bytes, expected {expected_size}")
        return True


def _get_descriptor_path(descriptor: object) -> str:
    return get_blob_path(get_field(descriptor, "digest", str))


def _is_foreign_layer(descriptor: Document) -> bool:
    return any(word in descriptor["mediaType"] for word in (".nondistributable.", ".foreign."))


def _list_subjects(descriptor: Document, tag: str, document: Document) -> Iterator[str]:
    """Yield the digests that the artifact `document` refers to."""
    annotations = get_field(descriptor, "annotations", dict, {})
    yield from (get_field(annotations, key, str) for key in _SUBJECT_ANNOTATIONS if key in annotations)
    if subject := get_field(document, "subject", dict, {}):
        yield get_field(subject, "digest", str)
    if match := _REFERRER_TAG.fullmatch(tag):
        yield f"sha256:{match[1]}"


class _IndexRewriter:
    """An attestation is its author's statement about the old digest, so it is dropped and never edited."""

    def __init__(self, stale: set[_ImageManifest], new_images: Mapping[ImageKey, NewImage], writer: BlobWriter) -> None:
        self._stale, self._new_images, self._writer = stale, new_images, writer
        self._new_blobs: dict[_ImageManifest, ImageBlob] = {}
        self.used_paths: set[str] = set()
        self.dropped_paths: set[str] = set()

    def rewrite_index(self, index: _ImageManifest) -> Document:
        descriptors = []
        for descriptor, child in zip(index.document.get("manifests") or (), index.children, strict=True):
            if child not in self._stale:
                descriptors.append(descriptor)
                self._mark_used(child)
            elif child.has_images:
                descriptors.append(self._rewrite_child(descriptor, child))
            else:
                self.dropped_paths.add(child.path)
        return index.document | {"manifests": descriptors}

    def _rewrite_child(self, descriptor: Document, child: _ImageManifest) -> Document:
        new_image = self._new_images[child.image] if child.image else None
        if child not in self._new_blobs:
            document = self._rewrite_image(child, new_image) if new_image else self.rewrite_index(child)
            self._new_blobs[child] = self._writer.add_document(document, child.path)
        descriptor = update_descriptor(descriptor, self._new_blobs[child])
        if new_image and _CONFIG_ANNOTATION in (descriptor.get("annotations") or ()):
            descriptor["annotations"][_CONFIG_ANNOTATION] = new_image.config.digest
        return descriptor

    def _rewrite_image(self, manifest: _ImageManifest, image: NewImage) -> Document:
        layers = list(manifest.document["layers"])
        for index, layer in image.layers.items():
            layers[index] = update_descriptor(layers[index], layer.blob)
        self.used_paths.update(map(_get_descriptor_path, layers))
        config = update_descriptor(manifest.document["config"], image.config)
        return manifest.document | {"config": config, "layers": layers}

    def _mark_used(self, manifest: _ImageManifest) -> None:
        if manifest.path not in self.used_paths:
            self.used_paths.update([manifest.path, *manifest.blob_paths])
            for child in manifest.children:
                self._mark_used(child)
