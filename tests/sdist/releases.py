"""Builds the wheels of a sample release, and calls an sdist's hooks as a build frontend does."""

import subprocess
import sys
import tarfile
import zipfile

from tests.builders import FIXTURES, SAMPLE
from tests.wheels import format_record_hash

PYTHON_TAG = f"cp3{sys.version_info.minor}"
NATIVE_TAG = f"{PYTHON_TAG}-{PYTHON_TAG}-manylinux_2_17_x86_64.manylinux2014_x86_64"
FUTURE_TAG = "cp399-cp399-manylinux_2_17_x86_64"
METADATA = """Metadata-Version: 2.4
Name: Demo.Kernels
Version: 1.0
Summary: Noyaux de démonstration
Description-Content-Type: text/markdown
License-File: legal/LICENSE
Dynamic: summary
{}
# Demo
"""
CODE_FILES = {
    "demo/kernels.cubin": (FIXTURES / "other/small-sm_100.cubin").read_bytes(),
    "demo/speed.fatbin": (FIXTURES / "containers/speed.fatbin").read_bytes(),
    "demo/libkernels.so": (SAMPLE / "cpu/x86-64-v3/libkernels.so").read_bytes(),
}


def make_release_wheel(
    directory, tag=NATIVE_TAG, files=CODE_FILES, fields="", metadata=METADATA, stem="demo_kernels-1.0"
):
    """`fields` are added to METADATA. The wheel's module has `tag`, so that a test can tell which one was installed."""
    dist_info = f"{stem}.dist-info"
    members = {
        "demo/__init__.py": f"TAG = {tag!r}\ndef main(): print(TAG)\n".encode(),
        "demo/empty é.txt": b"",
        **files,
        f"{dist_info}/METADATA": metadata.format(fields).encode(),
        f"{dist_info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
        f"{dist_info}/entry_points.txt": b"[console_scripts]\ndemo = demo:main\n",
        f"{dist_info}/licenses/legal/LICENSE": b"the licence",
    }
    rows = [f"{name},{format_record_hash(data)},{len(data)}\n" for name, data in members.items()]
    members[f"{dist_info}/RECORD"] = "".join([*rows, f"{dist_info}/RECORD,,\n"]).encode()
    directory.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := directory / f"{stem}-{tag}.whl", "w") as wheel:
        wheel.mkdir("demo")
        for name, data in members.items():
            info = zipfile.ZipInfo(name, (2020, 2, 3, 4, 5, 6))
            info.external_attr = (0o100755 if name.endswith(".so") else 0o100644) << 16
            wheel.writestr(info, data, zipfile.ZIP_DEFLATED)
    return path


def describe_members(wheel):
    """Return everything about the members that an installer reads."""
    with zipfile.ZipFile(wheel) as archive:
        return [(info.filename, info.date_time, info.external_attr, archive.read(info)) for info in archive.infolist()]


def extract_sdist(path, directory):
    with tarfile.open(path) as tar:
        tar.extractall(directory, filter="data")
    (root,) = directory.iterdir()
    return root


def format_hook_script(hook, output_directory, setup=""):
    return (
        f"import sys; sys.path.insert(0, '_multidiff'); {setup}\n"
        f"import multidiff_backend; print(multidiff_backend.{hook}({str(output_directory)!r}))"
    )


def call_hook(root, hook, output_directory, setup="", python=sys.executable):
    """Call `hook` after the statement `setup`, in an interpreter that has only the standard library."""
    output_directory.mkdir(exist_ok=True)
    command = [python, "-I", "-S", "-c", format_hook_script(hook, output_directory, setup)]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert "Traceback" not in process.stderr, process.stderr
    return process
