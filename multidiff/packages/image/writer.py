"""Writes the changed layers, and the configs, manifests and indexes that lead to them."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from multidiff.packages.image.blobs import BlobReader, BlobWriter, ImageBlob, compute_digest
from multidiff.packages.image.container_image import ContainerImage
from multidiff.packages.image.docker_manifest import DockerManifest
from multidiff.packages.image.layer_edits import ImageChanges, plan_layer_edits
from multidiff.packages.image.layers import Layer
from multidiff.packages.image.model import ImageKey, NewImage, NewLayer
from multidiff.packages.image.oci_index import OciIndex
from multidiff.packages.interface import Changes, WriteContext
from multidiff.packages.metadata.file_list import hash_file
from multidiff.packages.staging import create_subdirectory
from multidiff.packages.tar_archive import TarEdits
from multidiff.runtime.parallel import ProgressMeter


class _LayerJob(NamedTuple):
    layer: Layer
    edits: TarEdits
    output: Path


class ImageWriter:
    def __init__(self, blobs: BlobReader, context: WriteContext) -> None:
        self._blobs, self._context = blobs, context
        self._scratch_directory = create_subdirectory(context.scratch_directory)
        self._writer = BlobWriter(blobs, self._scratch_directory)
        self._hash_contents = functools.cache(lambda path: path and hash_file(path, "sha256"))
        self._successors: dict[str, ImageBlob] = {}
        """A new version of each changed layer, by its old path."""

    def write_images(
        self, changes: Mapping[ContainerImage, ImageChanges], indexes: Sequence[OciIndex | DockerManifest]
    ) -> tuple[Changes, list[str]]:
        """Return the changes to the outer package, and the paths of the dropped attestations and signatures."""
        new_images = self._write_layers_and_configs(changes)
        if not new_images:
            return Changes(), []
        used_paths, dropped_paths = set(), []
        for index in indexes:
            used, dropped = index.rewrite(new_images, self._writer)
            used_paths |= used
            dropped_paths += dropped
        # A blob that no manifest referred to before is not this run's to remove.
        for path in sorted({path for index in indexes for path in index.blob_paths} - used_paths):
            self._writer.remove_blob(path, self._successors.get(path))
        return self._writer.changes, dropped_paths

    def _write_layers_and_configs(self, changes: Mapping[ContainerImage, ImageChanges]) -> dict[ImageKey, NewImage]:
        """A layer that several images share is written once if they all edit it alike."""
        jobs: dict[Hashable, _LayerJob] = {}
        job_keys: dict[ContainerImage, dict[int, Hashable]] = {}
        for image, image_changes in changes.items():
            for layer_index, edits in sorted(plan_layer_edits(image, image_changes, self._scratch_directory).items()):
                layer = image.get_layer(layer_index)
                key = job_keys.setdefault(image, {})[layer_index] = (layer, self._compute_edits_key(edits))
                jobs.setdefault(key, _LayerJob(layer, edits, self._writer.create_scratch_path()))
        versions = dict(zip(jobs, self._write_layers(list(jobs.values())), strict=True))
        return {
            image.config.key: self._write_config(image, {index: versions[key] for index, key in keys.items()})
            for image, keys in job_keys.items()
        }

    def _compute_edits_key(self, edits: TarEdits) -> Hashable:
        replaced = frozenset((member, self._hash_contents(contents)) for member, contents in edits.replaced.items())
        inserted = frozenset(
            (tuple(info.get_info().values()), self._hash_contents(contents))
            for members in edits.inserted.values()
            for info, contents in members
        )
        return replaced, frozenset(edits.removed), inserted

    def _write_layers(self, jobs: Sequence[_LayerJob]) -> list[tuple[ImageBlob, str]]:
        """Return the blob and the diff ID of each."""
        meter = ProgressMeter(self._context.progress, sum(job.layer.archive.size for job in jobs))
        diff_ids = [job.layer.write(job.edits, job.output, self._context, meter) for job in jobs]
        blobs = [self._writer.add_blob(job.output, job.layer.path) for job in jobs]
        self._successors |= {job.layer.path: blob for job, blob in zip(jobs, blobs, strict=True)}
        return list(zip(blobs, diff_ids, strict=True))

    def _write_config(self, image: ContainerImage, versions: Mapping[int, tuple[ImageBlob, str]]) -> NewImage:
        config, config_path = image.config, image.config.key.config_path
        layers = {index: NewLayer(blob, config.diff_ids[index], diff_id) for index, (blob, diff_id) in versions.items()}
        diff_ids = [layers[index].diff_id if index in layers else old for index, old in enumerate(config.diff_ids)]
        blob = self._writer.add_document(config.replace_diff_ids(diff_ids), config_path)
        return NewImage(compute_digest([self._blobs.read_bytes(config_path)]), blob, layers)
