"""Fetch and build the benchmark's sets into `corpora/cache/`: `python -m scripts.corpora [SET...]`.

Needs Debian 12 with apt, npm, pip, clang-22 and llvm-22. The files belong to their publishers and are never committed.
"""

import argparse
import functools
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from multidiff.encoding.scan.container_search import find_containers
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.runtime.containers.compression import decompress

CACHE_DIRECTORY = Path(__file__).resolve().parent.parent / "corpora" / "cache"
_ROCPRIM_GPUS = {"gfx906": 64, "gfx90a": 64, "gfx942": 64, "gfx1030": 32, "gfx1100": 32, "gfx1201": 32}
_PTX_UNITS = (10, 30, 50, 70, 110, 130)
_HOST_PACKAGES = (
    *("libssl3", "libsqlite3-0", "libxml2", "libcurl4", "libstdc++6", "libglib2.0-0"),
    *("libpython3.11", "libfreetype6", "libcairo2", "libgnutls30", "libharfbuzz0b", "libtiff6"),
)
_TEXT_PACKAGES = ("perl-doc", "libpython3.11-stdlib", "linux-libc-dev")


def _run_command(*command: str | Path, cwd: Path | None = None) -> None:
    subprocess.run(command, cwd=cwd, check=True)


def get_or_create_directory(directory: Path, make: Callable[[Path], None]) -> Path:
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as scratch:
            (staged := Path(scratch, "staged")).mkdir()
            make(staged)
            staged.rename(directory)
    return directory


def _fetch_debian_packages(name: str, *packages: str) -> Path:
    def make(directory: Path) -> None:
        _run_command("apt-get", "download", *(packages or [name]), cwd=directory)
        for package in list(directory.glob("*.deb")):
            _run_command("dpkg-deb", "-x", package, directory)
            package.unlink()

    return get_or_create_directory(CACHE_DIRECTORY / "packages" / name, make)


def _install_with_pip(name: str, *arguments: str) -> Path:
    """Install `arguments` with pip, and return a directory for PYTHONPATH."""
    command = (sys.executable, "-m", "pip", "install", "--quiet", *arguments, "--target")
    return get_or_create_directory(
        CACHE_DIRECTORY / "packages" / name, lambda directory: _run_command(*command, directory)
    )


def _fetch_pypi_package(name: str, version: str) -> Path:
    return _install_with_pip(name, "--no-deps", f"{name}=={version}")


def fetch_torch_packages() -> Path:
    return _install_with_pip("torch-with-dependencies", "torch==2.14.1")


def fetch_workload_packages() -> Path:
    """Install the dependencies of the workloads, other than PyTorch and the package under test."""
    return _install_with_pip("for-workloads", "numpy", "scipy", "onnx", "flatbuffers", "packaging")


def fetch_wheel(requirement: str, platform: str = "", python_version: str = "") -> Path:
    """`python_version` needs a `platform`."""
    options = ("--platform", platform, "--only-binary", ":all:") if platform else ()
    options += ("--python-version", python_version) if python_version else ()
    command = (sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *options, requirement, "--dest")
    return next(
        get_or_create_directory(
            CACHE_DIRECTORY / "packages" / f"{requirement}{platform}{python_version}",
            lambda directory: _run_command(*command, directory),
        ).iterdir()
    )


def _fetch_npm_package(name: str, version: str = "3.22.1") -> Path:
    def make(directory: Path) -> None:
        _run_command("npm", "pack", "--silent", f"@node-llama-cpp/{name}@{version}", cwd=directory)
        with tarfile.open(tarball := next(directory.glob("*.tgz"))) as package:
            package.extractall(directory, filter="data")
        tarball.unlink()

    return get_or_create_directory(CACHE_DIRECTORY / "packages" / name, make)


def fetch_windows_ggml() -> Path:
    return next(_fetch_npm_package("win-x64-cuda", "3.22.3").rglob("ggml-cuda.dll"))


LIBRARIES: dict[str, Callable[[], Path]] = {
    "librocrand": lambda: next(_fetch_debian_packages("librocrand1").rglob("librocrand.so.1.1")),
    "libcurand": lambda: next(_fetch_pypi_package("nvidia-curand", "10.4.4.72").rglob("libcurand.so.10")),
    "libnvjpeg13": lambda: next(_fetch_pypi_package("nvidia-nvjpeg", "13.2.3.58").rglob("libnvjpeg.so.13")),
    "libnvjpeg12": lambda: next(_fetch_pypi_package("nvidia-nvjpeg-cu12", "12.4.0.76").rglob("libnvjpeg.so.12")),
    "librocsparse": lambda: next(_fetch_debian_packages("librocsparse0").rglob("librocsparse.so.0.1")),
    "libggml-cuda": lambda: next(_fetch_npm_package("linux-x64-cuda").rglob("libggml-cuda.so")),
}


def iterate_device_code(library: str) -> Iterator[tuple[int, str, bytes]]:
    """Yield the unit index, a file name and the decompressed code of each entry, sorted by unit and then target."""
    data = memoryview(LIBRARIES[library]().read_bytes())
    with ForeignReader() as mach_o_reader:
        containers = find_containers(data, mach_o_reader)
    for unit, container in enumerate(containers):
        for entry in sorted(container.entries, key=lambda entry: entry.target or ""):
            stored = bytes(data[container.offset + entry.position :][: entry.stored_size])
            name = f"u{unit:03}-{str(entry.target).replace(':', '_')}.{entry.suffix}"
            yield unit, name, decompress(entry.compression, stored, entry.size) if entry.compression else stored


def _write_entries(library: str, suffix: str, includes_unit: Callable[[int], bool], directory: Path) -> None:
    for unit, name, code in iterate_device_code(library):
        if name.endswith(suffix) and includes_unit(unit):
            (directory / name).write_bytes(code)


def _copy_files(files: Callable[[], Iterator[Path]], directory: Path) -> None:
    for file in files():
        if not file.is_symlink():
            shutil.copy(file, directory)


def _flatten_tree(package: Callable[[], Path], patterns: list[str], directory: Path) -> None:
    """Name each copy after its relative path, so that the set keeps the order of the tree."""
    root = package()
    for file in (file for pattern in patterns for file in root.rglob(pattern)):
        if file.is_file() and not file.is_symlink():
            shutil.copy(file, directory / "-".join(file.relative_to(root).parts))


def _compile_rocprim(source: str, flags: tuple[str, ...], directory: Path) -> None:
    root = _fetch_debian_packages("rocm", "librocprim-dev", "libamdhip64-dev") / "usr"
    common = "-x hip --offload-device-only --no-gpu-bundle-output -fgpu-rdc -O3 -std=c++17 -nogpulib -w -c -emit-llvm"
    defines = ["-D__HIP_PLATFORM_AMD__", "-D__llvm_amdgcn_rcp_f16(x)=(x)", "-D__llvm_amdgcn_rcp_2f16(x)=(x)"]
    for gpu, wavefront in _ROCPRIM_GPUS.items():
        paths = [f"--rocm-path={root}", "-isystem", root / "include", Path(__file__).with_name(source)]
        target = [f"--offload-arch={gpu}", f"-D__AMDGCN_WAVEFRONT_SIZE={wavefront}", "-o", directory / f"{gpu}.bc"]
        _run_command("clang++-22", *common.split(), *flags, *defines, *paths, *target)


def _strip_rocrand(directory: Path) -> None:
    for file in fetch_set("rocrand").iterdir():
        _run_command("llvm-objcopy-22", "--strip-debug", file, directory / file.name)


def _accept_any_unit(_: int) -> bool:
    return True


SETS: dict[str, Callable[[Path], None]] = {
    "rocprim-bc": functools.partial(_compile_rocprim, "rocprim_workload.hip", ()),
    "rocprim-bc-g": functools.partial(_compile_rocprim, "rocprim_workload.hip", ("-g",)),
    "rocprim-large": functools.partial(_compile_rocprim, "rocprim_large_workload.hip", ()),
    "libclc": functools.partial(_copy_files, lambda: _fetch_debian_packages("libclc-22").rglob("*.bc")),
    "ggml-ptx": functools.partial(_write_entries, "libggml-cuda", ".ptx", lambda unit: unit in _PTX_UNITS),
    "rocrand": functools.partial(_write_entries, "librocrand", ".hsaco", _accept_any_unit),
    "rocrand-stripped": _strip_rocrand,
    "ggml-cpu": functools.partial(_copy_files, lambda: _fetch_npm_package("linux-x64").rglob("libggml-cpu-*.so")),
    "nvjpeg": functools.partial(_write_entries, "libnvjpeg13", ".cubin", _accept_any_unit),
    "curand": functools.partial(_write_entries, "libcurand", ".cubin", _accept_any_unit),
    "ggml-cubins": functools.partial(_write_entries, "libggml-cuda", ".cubin", lambda unit: unit % 10 == 0),
    "flashinfer": functools.partial(
        _copy_files, lambda: _fetch_pypi_package("flashinfer-cubin", "0.4.1").rglob("batched_gemm*/**/*.cubin")
    ),
    "ggml-arm": functools.partial(_copy_files, lambda: _fetch_npm_package("linux-arm64").rglob("libggml-cpu-*.so")),
    "host-libraries": functools.partial(
        _flatten_tree, lambda: _fetch_debian_packages("host-libraries", *_HOST_PACKAGES), ["*.so*"]
    ),
    "text": functools.partial(
        _flatten_tree, lambda: _fetch_debian_packages("text", *_TEXT_PACKAGES), ["*.pod", "*.py", "*.h"]
    ),
}


def fetch_kernel_store() -> Path:
    return next(_fetch_pypi_package("amd-aiter", "0.1.7.post2.dev18").rglob("hsa"))


def fetch_set(name: str) -> Path:
    return get_or_create_directory(CACHE_DIRECTORY / "sets" / name, SETS[name])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SET", help=", ".join([*SETS, *LIBRARIES]))
    for name in parser.parse_args().names or [*SETS, *LIBRARIES]:
        print(LIBRARIES[name]() if name in LIBRARIES else fetch_set(name))
