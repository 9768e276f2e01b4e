"""The Windows build, run under Wine from Linux."""

import json
import sys

import pytest

import multidiff
from multidiff import checkout
from multidiff.runtime.targets import host_cpu
from tests.builders import FIXTURES, ROOT, SAMPLE, read_tree, write_tree
from tests.test_golden import GOLDEN
from tests.wine import to_windows_path

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it starts Wine")
RUNTIME = ROOT / "multidiff/runtime"


@pytest.fixture
def command(wine, tmp_path):
    def run(*arguments, status=0, **options):
        process = wine.python("-m", "multidiff", *arguments, cwd=tmp_path, **options)
        assert process.returncode == status and "Traceback" not in str(process.stderr), process.stderr
        return process

    return run


def compile_for_windows(tool, source, output, *options):
    checkout.rebuild_for_windows_if_stale()
    tool("x86_64-w64-mingw32-gcc", "-Wall", "-Werror", source, *options, "-o", output)
    return output


def test_windows_specific_and_golden_tests_pass(wine):
    tests = ["tests/windows/test_files.py", "tests/test_golden.py::test_golden_archive_extracts_correctly"]
    process = wine.python("-m", "pytest", "--quiet", "-p", "no:cacheprovider", *tests, cwd=ROOT)
    assert process.returncode == 0 and "skipped" not in process.stdout, process.stdout + process.stderr


def test_windows_and_linux_write_identical_archives(command, tmp_path):
    files = {f"gpu/{name}": contents for name, contents in read_tree(SAMPLE / "amdgpu").items()}
    files |= {"dossier é/line ends.txt": b"\n\r\n\x1a\n" * 99, "pe.dll": (FIXTURES / "other/pe.dll").read_bytes()}
    for path in [write_tree(tmp_path / "in", files), *(tmp_path / "in").rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    command("encode", "in", "-o", "windows.mdiff")
    multidiff.encode(tmp_path / "in", tmp_path / "linux.mdiff")
    assert (tmp_path / "windows.mdiff").read_bytes() == (tmp_path / "linux.mdiff").read_bytes()
    command("extract", "linux.mdiff", "-C", "out")
    assert read_tree(tmp_path / "out/in") == files
    streamed = command("extract", "linux.mdiff", "in/dossier é/line ends.txt", "-o", "-", text=False)
    assert streamed.stdout == files["dossier é/line ends.txt"]


def test_c_program_reads_golden_archives(tool, wine, tmp_path):
    link_options = [f"-I{RUNTIME}", RUNTIME / "libmultidiff.lib"]
    program = compile_for_windows(tool, ROOT / "tests/c/read_all.c", tmp_path / "read_all.exe", *link_options)
    process = wine(program, *map(to_windows_path, GOLDEN), text=False, WINEPATH=to_windows_path(RUNTIME))
    expected = []
    for path in GOLDEN:
        with multidiff.open(path) as archive:
            expected += [archive.read(member.name) for member in archive.members if member.exact and not member.link]
    assert process.returncode == 0 and process.stdout == b"".join(expected)


def test_native_detects_gpus_and_cpu(tool, wine, tmp_path):
    source = ROOT / "tests/mocks/windows/drivers.c"
    drivers = compile_for_windows(tool, source, tmp_path / "drivers.dll", "-shared")
    # Python loads drivers only from the system directory.
    installed = [wine.root / "prefix/drive_c/windows/system32" / name for name in ("nvml.dll", "amdhip64_6.dll")]
    script = """import json; from multidiff.runtime.targets import host_cpu, host_gpus as h
gpus = (*h.detect_nvidia_gpus().gpus, *h.detect_amd_gpus().gpus)
print(json.dumps([[gpu.target for gpu in gpus], host_cpu.detect_cpu().name]))"""
    for path in installed:
        path.write_bytes(drivers.read_bytes())
    try:
        process = wine.python("-c", script, MOCK_GPUS="1")
    finally:
        for path in installed:
            path.unlink()
    assert json.loads(process.stdout) == [["sm_86", "gfx1100"], host_cpu.detect_cpu().name], process.stderr
