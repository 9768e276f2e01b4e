"""Print the size that a library adds to a container image: original, thin, packed, and packed with a warm cache."""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

import multidiff


def measure_layer_size(paths: Iterable[Path]) -> int:
    """Return the size of `paths` as a registry stores a layer: a tar file at gzip's default level."""
    with tempfile.TemporaryFile() as layer:
        with tarfile.open(fileobj=layer, mode="w:gz", compresslevel=6) as tar:
            for path in sorted(paths):
                tar.add(path, recursive=False)
        return layer.tell()


def _format_sizes(*files: Path) -> str:
    return f"{measure_layer_size(files) / 1e6:.2f} ({sum(file.stat().st_size for file in files) / 1e6:.2f})"


def _measure_library(library: Path, gpu: str, scratch: Path) -> list[str]:
    thin, packed, cache = scratch / "thin", scratch / "packed", scratch / "cache"
    multidiff.thin(library, thin, arch=gpu)
    multidiff.pack(library, packed, repack=True)
    with multidiff.open(packed) as archive:
        targets = [target for target in archive.targets if target.startswith(("sm_", "gfx"))]
    sizes = [_format_sizes(library), _format_sizes(thin), _format_sizes(packed)]
    for gpus in ([gpu], targets):
        command = [sys.executable, "-m", "multidiff", "cache", "-q", "--warm", packed, "--arch", ",".join(gpus)]
        subprocess.run(command, env=os.environ | {"MULTIDIFF_CACHE_DIR": str(cache)}, check=True)
        sizes.append(_format_sizes(packed, *filter(Path.is_file, cache.rglob("*"))))
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu")
    parser.add_argument("libraries", nargs="+", type=Path, metavar="library")
    arguments = parser.parse_args()
    for library in arguments.libraries:
        with tempfile.TemporaryDirectory() as scratch:
            sizes = _measure_library(library.resolve(), arguments.gpu, Path(scratch))
        print(f"| {library.name}, {arguments.gpu} | {' | '.join(sizes)} |")


if __name__ == "__main__":
    main()
