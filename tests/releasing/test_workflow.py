"""The checks of the CI workflow that need no GitHub runner."""

import os
import re
import subprocess
import textwrap

import pytest

import multidiff
from tests.builders import ROOT

WORKFLOW = ROOT / ".github/workflows/ci.yml"


def test_actionlint_reports_no_errors(tool):
    command = [tool.find("actionlint"), "-shellcheck", tool.find("shellcheck"), WORKFLOW]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, ""), process.stderr


@pytest.mark.parametrize(("tag", "status"), [("v{}", 0), ("{}", 0), ("v{}1", 1), ("v0.1", 1)])
def test_a_tag_must_name_the_version(tag, status):
    step = re.search(r"name: Check that the tag.*?run: \|\n(.*?)\n      - ", WORKFLOW.read_text(), re.DOTALL)[1]
    environment = os.environ | {"GITHUB_REF_NAME": tag.format(multidiff.__version__)}
    assert subprocess.run(["bash", "-ec", textwrap.dedent(step)], cwd=ROOT, env=environment).returncode == status
