"""Tests that LIEF is imported only for Mach-O input, and then only in its worker process."""

import json
import subprocess
import sys

import pytest

from tests.builders import FIXTURES, SAMPLE, write_tree

# Audit events report every import and every new process, whichever module causes them.
_SCRIPT = """
import json, sys
events = set()
def record_event(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] == "lief":
        events.add("import")
    if event == "subprocess.Popen" and "lief_worker" in str(arguments[1]):
        events.add("worker")
sys.addaudithook(record_event)
import multidiff
multidiff.encode("inputs", "base.mdiff", effort="fast")
multidiff.encode("inputs", "update.mdiff", effort="fast", base="base.mdiff")
multidiff.merge(["base.mdiff", "update.mdiff"], "merged.mdiff", effort="fast")
multidiff.inspect("inputs")
multidiff.thin("inputs", "thinned", arch="gfx90a,sm_90", allow_missing=True)
multidiff.pack("inputs", "packed", effort="fast")
print(json.dumps(sorted(events)))
"""
_OTHER_FORMATS = [
    SAMPLE / "amdgpu/kernels-gfx90a.hsaco",
    SAMPLE / "bitcode/kernels-gfx90a.bc",
    SAMPLE / "cpu/x86-64-v3/libkernels.so",
    SAMPLE / "nvidia/kernels-compute_80.ptx",
    SAMPLE / "nvidia/kernels-sm_90.cubin",
    FIXTURES / "containers/speed.fatbin",
    FIXTURES / "other/pe.dll",
    FIXTURES / "windows/bundle.obj",
]


@pytest.mark.parametrize(
    ("paths", "expected_events"),
    [(_OTHER_FORMATS, []), ([FIXTURES / "other/mach-o.o", FIXTURES / "windows/bundle.obj"], ["worker"])],
    ids=["other formats", "Mach-O"],
)
def test_only_mach_o_input_starts_lief(tmp_path, paths, expected_events):
    # A Java class has the magic of a Mach-O universal file.
    files = {path.name: path.read_bytes() for path in paths} | {"K.class": b"\xca\xfe\xba\xbe\0\0\0\x34" + bytes(999)}
    write_tree(tmp_path / "inputs", files)
    output = subprocess.check_output([sys.executable, "-c", _SCRIPT], cwd=tmp_path)
    assert json.loads(output) == expected_events
