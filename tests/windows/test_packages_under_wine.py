"""The commands that rewrite and check packages, run with Python for Windows."""

import json
import sys

import pytest

from tests.builders import read_tree, write_tree
from tests.hosts import FATBIN
from tests.wheels import add_wheel_metadata, assert_record_is_valid, make_wheel, read_wheel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it starts Wine")
WHEEL, DIRECTORY = "demo-1.0-py3-none-win_amd64.whl", "site é"
UNITS = [FATBIN] * 6
# One process runs all the commands, so a file that one of them leaves open or mapped makes the next one fail.
SCRIPT = """import json, sys
from multidiff.cli.main import main
sys.exit(any(main(arguments) for arguments in json.loads(sys.argv[1])))"""


def test_a_wheel_and_a_directory_are_packed_verified_and_unpacked_in_place(windows_hosts, wine, tmp_path):
    def run_commands(*commands):
        process = wine.python("-c", SCRIPT, json.dumps(commands), cwd=tmp_path)
        assert not process.returncode, process.stderr
        assert not list(tmp_path.rglob(".multidiff*"))
        return process.stdout + process.stderr, read_wheel(tmp_path / WHEEL), read_tree(tmp_path / DIRECTORY)

    library = windows_hosts.build(tmp_path / "build/host.dll", UNITS, compiler_options=["-DTLS"]).read_bytes()
    files = {"demo/host.pyd": library, "demo/__init__.py": b"\r\n\x1a\n"}
    for root in (tmp_path, tmp_path / "original"):
        write_tree(root / DIRECTORY, add_wheel_metadata(files))
        make_wheel(root / WHEEL, files)

    output, *packages = run_commands(
        ["inspect", WHEEL, DIRECTORY, "--estimate"],
        ["pack", WHEEL, DIRECTORY, "--in-place", "--fast"],
        *(["verify", name, "--against", f"original\\{name}"] for name in (WHEEL, DIRECTORY)),
    )
    assert "Estimate: pack turns" in output and f'multidiff pack {WHEEL} "site ' in output
    assert output.count("1 file packed") == output.count("equal to the original") == 2
    for contents in packages:
        assert_record_is_valid(contents)
        assert len(contents["demo/host.pyd"]) < len(library) / 2

    _, *packages = run_commands(["unpack", WHEEL, DIRECTORY, "--in-place"])
    assert packages == [add_wheel_metadata(files)] * 2
