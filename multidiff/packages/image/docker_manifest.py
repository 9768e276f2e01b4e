"""Reads and rewrites the `manifest.json` and `repositories` files of a `docker save` archive."""

from collections.abc import Mapping

from multidiff.packages.image.blobs import BlobReader, BlobWriter, Document, get_field, get_strings, prefix_errors
from multidiff.packages.image.model import MAX_MANIFEST_COUNT, ImageKey, NewImage, update_descriptor
from multidiff.runtime.errors import require

MANIFEST_PATH = "manifest.json"
_REPOSITORIES_PATH = "repositories"


def is_docker_manifest(document: object) -> bool:
    """Other kinds of archive have a `manifest.json` too."""
    entries = document if isinstance(document, list) else []
    return bool(entries) and all(isinstance(entry, dict) and {"Config", "Layers"} <= entry.keys() for entry in entries)


class DockerManifest:
    def __init__(self, blobs: BlobReader) -> None:
        self._blobs = blobs
        self._entries: list[Document] = blobs.read_document(MANIFEST_PATH)
        require(len(self._entries) <= MAX_MANIFEST_COUNT, f"it has more than {MAX_MANIFEST_COUNT} manifests")
        self.names: dict[ImageKey, str] = {}
        """The first tag of each image, or an empty string."""
        with prefix_errors(MANIFEST_PATH):
            self._images = list(map(self._read_entry, self._entries))

    @property
    def blob_paths(self) -> set[str]:
        return {path for image in self._images for path in image.blob_paths}

    def rewrite(self, new_images: Mapping[ImageKey, NewImage], writer: BlobWriter) -> tuple[set[str], list[str]]:
        """Return the paths of the blobs that are still in use, and an empty list: this format has no attestations."""
        new_ids = {image.old_id: image.config.digest for image in new_images.values()}
        entries, used_paths = [], set[str]()
        for entry, key in zip(self._entries, self._images, strict=True):
            image = new_images.get(key)
            entry = _update_entry(entry, image) if image else dict(entry)
            if entry.get("Parent") in new_ids:
                entry["Parent"] = new_ids[entry["Parent"]]
            entries.append(entry)
            used_paths.update(filter(None, map(self._blobs.find_path, (entry["Config"], *(entry["Layers"] or ())))))
        writer.write_document(MANIFEST_PATH, entries)
        if self._blobs.find_path(_REPOSITORIES_PATH):
            self._update_repositories(new_images, writer)
        return used_paths, []

    def _read_entry(self, entry: Document) -> ImageKey:
        get_field(entry, "Parent", str, "")
        for source in get_field(entry, "LayerSources", dict, {}).values():
            get_field(source, "digest", str)
        layer_paths = map(self._blobs.resolve_path, get_strings(entry, "Layers"))
        image = ImageKey(self._blobs.resolve_path(get_field(entry, "Config", str)), tuple(layer_paths))
        self.names.setdefault(image, next(iter(get_strings(entry, "RepoTags")), ""))
        return image

    def _update_repositories(self, new_images: Mapping[ImageKey, NewImage], writer: BlobWriter) -> None:
        """Since Docker 25, a tag maps to its top layer's diff ID. Before, it mapped to a directory, which stays."""
        repositories = self._blobs.read_document(_REPOSITORIES_PATH)
        for entry, key in zip(self._entries, self._images, strict=True):
            layer = new_images[key].layers.get(len(key.layer_paths) - 1) if key in new_images else None
            for reference in get_strings(entry, "RepoTags"):
                name, _, tag = reference.rpartition(":")
                with prefix_errors(_REPOSITORIES_PATH):
                    tags = get_field(repositories, name, dict, {})
                if layer and tags.get(tag) == layer.old_diff_id.partition(":")[2]:
                    tags[tag] = layer.diff_id.partition(":")[2]
        writer.write_document(_REPOSITORIES_PATH, repositories)


def _update_entry(entry: Document, image: NewImage) -> Document:
    layer_paths = list(entry["Layers"])
    for index, layer in image.layers.items():
        layer_paths[index] = layer.blob.path
    updated = entry | {"Config": image.config.path, "Layers": layer_paths}
    if sources := entry.get("LayerSources"):
        old_diff_ids = {layer.old_diff_id for layer in image.layers.values()}
        updated["LayerSources"] = {key: value for key, value in sources.items() if key not in old_diff_ids} | {
            layer.diff_id: update_descriptor(sources[layer.old_diff_id], layer.blob)
            for layer in image.layers.values()
            if layer.old_diff_id in sources
        }
    return updated
