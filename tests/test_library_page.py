"""The examples of docs/library.md run as they are written."""

import os
import re
import subprocess
import sys

from tests.builders import ROOT, read_hsaco


def test_documented_examples_run_in_order(tmp_path, private_cache, tool):
    tool("cc", "--version")
    for directory in ("corpora", "docs"):
        (tmp_path / directory).symlink_to(ROOT / directory)
    page = (ROOT / "docs/library.md").read_text()
    variables = os.environ | {
        "PYTHONPATH": str(ROOT),
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
    }
    for language, command in (("python", [sys.executable, "-c"]), ("sh", ["sh", "-ec"])):
        source = "".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))
        subprocess.run([*command, source], cwd=tmp_path, env=variables, check=True)
    assert (tmp_path / "build/tour/gfx90a.hsaco").read_bytes() == read_hsaco("gfx90a")
    assert sorted(os.listdir(tmp_path / "build/tour/out/amdgpu")) == ["kernels-gfx1100.hsaco", "kernels-gfx942.hsaco"]
