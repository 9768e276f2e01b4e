"""Generates the golden packed files: `python -m tests.golden.packed`. An existing file is never rewritten.

Each file is named after the major release that wrote it.
"""

import hashlib
import subprocess
import tempfile
from pathlib import Path

import multidiff
from tests.builders import ZSTD, build_compressed_bundle, build_fatbin, build_fatbin_entry, read_cubin
from tests.hosts import BUNDLE, FATBIN, Hosts
from tests.windows_hosts import WindowsHosts

RELEASE = multidiff.__version__.partition(".")[0]
COMPRESSED = build_fatbin(*(build_fatbin_entry(sm, read_cubin(sm), flags=ZSTD, level=5) for sm in (80, 90)))
UNITS = [FATBIN, FATBIN, FATBIN, COMPRESSED, BUNDLE, build_compressed_bundle(BUNDLE)]


def _run_command(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True)


def create_linux_hosts(directory):
    hosts = Hosts(_run_command, directory)
    # The mock runtime is preloaded and not linked, so that the files contain no path of the build machine.
    hosts.get_runtime_options = lambda _: []
    return hosts


def _build_library(directory):
    return create_linux_hosts(directory).build(directory / "libgolden.so", UNITS)


def _build_dll(directory):
    return WindowsHosts(_run_command, None, directory).build(
        directory / "golden.dll", UNITS, "dll", "/pdbaltpath:golden.pdb"
    )


if __name__ == "__main__":
    for name, build in {f"packed-{RELEASE}.so": _build_library, f"packed-{RELEASE}-windows.dll": _build_dll}.items():
        if not (path := Path(__file__).with_name(name)).exists():
            with tempfile.TemporaryDirectory() as directory:
                original = build(Path(directory))
                assert not multidiff.pack(original, path).libraries[0].reason
                path.with_suffix(".sha256").write_text(hashlib.sha256(original.read_bytes()).hexdigest() + "\n")
