"""The images in an OCI layout or a `docker save` archive, as one package of the files in their layers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from multidiff.packages.archive_package import extract_regular_files
from multidiff.packages.expansion import ExpansionBudget
from multidiff.packages.image.blobs import BlobReader
from multidiff.packages.image.container_image import ContainerImage, ImageConfig
from multidiff.packages.image.docker_manifest import MANIFEST_PATH, DockerManifest, is_docker_manifest
from multidiff.packages.image.file_system import Node
from multidiff.packages.image.layer_edits import Addition, ImageChanges
from multidiff.packages.image.layers import Layer
from multidiff.packages.image.listing import ImageNode, list_files
from multidiff.packages.image.model import ImageKey
from multidiff.packages.image.oci_index import LAYOUT_PATH, OciIndex
from multidiff.packages.image.writer import ImageWriter
from multidiff.packages.interface import (
    Changes,
    FileFilter,
    InvalidPackageError,
    Package,
    PackageFile,
    WriteContext,
    WriteResult,
)
from multidiff.packages.metadata.file_lists import InstalledDistribution
from multidiff.runtime.errors import Malformed
from multidiff.runtime.parallel import Progress, ProgressMeter, map_in_order, split_into_stages


def is_image(outer: Package) -> bool:
    """Return whether the directory or archive `outer` stores container images at its root."""
    paths = set() if outer.is_single_file else {file.relative_path for file in outer.files}
    if LAYOUT_PATH in paths:
        return True
    if MANIFEST_PATH in paths:
        with suppress(Malformed):
            return is_docker_manifest(BlobReader(outer).read_document(MANIFEST_PATH))
    return False


class ImagePackage(Package):
    """Wraps the package that stores the blobs. Layers are opened on first use."""

    format_name = "container image"
    is_solid = True

    def __init__(self, outer: Package) -> None:
        self._outer, self.path, self.size = outer, outer.path, outer.size
        self.context = outer.context._replace(budget=outer.context.budget or ExpansionBudget(outer.size))
        self._blobs = BlobReader(outer)
        self._images: list[ContainerImage] = []
        self._nodes: dict[PackageFile, ImageNode] | None = None
        with ExitStack() as cleanup, self._translate_errors():
            cleanup.enter_context(outer)
            self._indexes: list[OciIndex | DockerManifest] = []
            if LAYOUT_PATH in self._blobs.files:
                self._indexes.append(OciIndex(self._blobs))
            if MANIFEST_PATH in self._blobs.files:
                self._indexes.append(DockerManifest(self._blobs))
            self._names = {key: name for index in self._indexes for key, name in index.names.items()}
            self._configs = [ImageConfig(self._blobs, key) for key in self._names]
            self._cleanup = cleanup.pop_all()
        self._prefixes = _format_prefixes(self._configs, self._names)

    @classmethod
    def has_format(cls, name: str, header: bytes) -> bool:
        """`is_image` decides, from the files of the outer package."""
        return False

    @property
    def files(self) -> list[PackageFile]:  # type: ignore[override]
        return list(self._load_nodes())

    @contextmanager
    def open_file(self, file: PackageFile) -> Iterator[IO[bytes]]:
        image, node = self._load_nodes()[file]
        with self._translate_errors(), image.open_node(node) as stream:
            yield stream

    def extract_files(
        self,
        scratch_directory: Path,
        select: FileFilter | None = None,
        threads: int = 1,
        progress: Progress | None = None,
    ) -> dict[PackageFile, Path]:
        loading, extracting = split_into_stages(progress, 4, 1)
        self._load_nodes(threads, loading)
        return extract_regular_files(self, scratch_directory, select, threads, extracting)

    def get_distribution(self, file: PackageFile) -> InstalledDistribution:
        """Hidden files belong to no Python package, so they get no store that would outlive them."""
        image, node = self._load_nodes()[file]
        root = image.get_root(node.end_index)
        if node.end_index < image.layer_count:
            return InstalledDistribution(root=root)
        with self._translate_errors():
            return image.get_file_lists(node.end_index).get_distribution(node.path)._replace(root=root)

    def get_aliases(self, file: PackageFile) -> list[str]:
        image, node = self._load_nodes()[file]
        return list(map(image.get_relative_path, image.list_links(node)))

    def get_properties(self) -> dict[str, object]:
        return {
            f"{prefix}config field {name}": value
            for config, prefix in zip(self._configs, self._prefixes, strict=True)
            for name, value in config.replace_diff_ids([]).items()
        }

    def check_metadata(self, threads: int = 1, progress: Progress | None = None) -> list[str]:
        """Digests are checked when the layers are opened. This checks the lists in each final file system."""
        self._load_nodes(threads)
        stages = split_into_stages(progress, *[1] * len(self._images))
        with self._translate_errors():
            return [
                image.get_root(image.layer_count) + message
                for image, stage in zip(self._images, stages, strict=True)
                for message in image.check_file_lists(threads, stage)
            ]

    def write(self, changes: Changes, output: Path, context: WriteContext) -> WriteResult:
        compressing, copying = split_into_stages(context.progress, 10, 1)
        with self._translate_errors():
            writer = ImageWriter(self._blobs, context._replace(progress=compressing))
            outer_changes, dropped_paths = writer.write_images(self._split_changes(changes), self._indexes)
        result = self._outer.write(outer_changes, output, context._replace(progress=copying))
        return WriteResult(result.size, dropped_paths)

    def close(self) -> None:
        self._cleanup.close()

    def _load_nodes(self, threads: int = 1, progress: Progress | None = None) -> dict[PackageFile, ImageNode]:
        if self._nodes is None:
            with self._translate_errors():
                layers, listing_size = self._open_layers(threads, progress), 0
                for config, prefix in zip(self._configs, self._prefixes, strict=True):
                    self._images.append(ContainerImage(config, prefix, layers, listing_size))
                    listing_size = self._images[-1].file_system.listing_size
                self._nodes = list_files(self._images)
        return self._nodes

    def _open_layers(self, threads: int, progress: Progress | None) -> dict[str, Layer]:
        diff_ids = defaultdict(list)
        for config in self._configs:
            for path, diff_id in zip(config.key.layer_paths, config.diff_ids, strict=True):
                if path:
                    diff_ids[path].append(diff_id)
        sizes = {path: self._blobs.get_file(path).size for path in diff_ids}
        meter = ProgressMeter(progress, sum(sizes.values()))

        def open_layer(path: str) -> Layer:
            layer = Layer(self._blobs, path, self.context)
            self._cleanup.enter_context(layer.archive)
            for diff_id in diff_ids[path]:
                layer.check_diff_id(diff_id)
            meter.advance(sizes[path])
            return layer

        return dict(zip(diff_ids, map_in_order(open_layer, list(diff_ids), threads), strict=True))

    def _split_changes(self, changes: Changes) -> dict[ContainerImage, ImageChanges]:
        """A new file goes into every image that has a library of its batch, since images share rewritten contents."""
        nodes, by_image = self._load_nodes(), {image: ImageChanges({}, set(), []) for image in self._images}
        distributions: dict[Path, InstalledDistribution] = {}
        dependents: dict[tuple[ContainerImage, InstalledDistribution], list[Node]] = defaultdict(list)
        for file in (file for file in nodes if file in changes.replaced):
            (image, node), contents = nodes[file], changes.replaced[file]
            by_image[image].replaced[node] = contents
            if contents not in distributions:
                distributions[contents] = self.get_distribution(file)
            dependents[image, distributions[contents]].append(node)
        for image, node in map(nodes.__getitem__, changes.removed):
            by_image[image].removed.add(node)
        for path, (contents, distribution) in sorted(changes.added.items()):
            for image in self._images:
                if libraries := dependents.get((image, distribution)):
                    by_image[image].added.append(Addition(path.removeprefix(distribution.root), contents, libraries))
        return by_image

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Malformed as cause:
            raise InvalidPackageError(self.path, self.format_name, str(cause)) from cause


def _format_prefixes(configs: Sequence[ImageConfig], names: Mapping[ImageKey, str]) -> list[str]:
    """Return a directory name for each of several images. It has no digest, so that a rewrite does not change it."""
    if len(configs) == 1:
        return [""]
    counts, prefixes = Counter[str](), []
    for config in configs:
        label = f"{names[config.key].rpartition('/')[2]} {config.platform.replace('/', '-')}".strip()
        counts[label] += 1
        prefixes.append(f"[{label}]/" if counts[label] == 1 else f"[{label} #{counts[label]}]/")
    return prefixes
