"""Pins the sample's archive sizes, so that a change shows in review. `python -m tests.test_sizes` updates them."""

import json
import tempfile
from pathlib import Path

import pytest

import multidiff
from tests.builders import FIXTURES, SAMPLE

PINNED = Path(__file__).with_name("sizes.json")
DIRECTORIES = {directory.name: directory for directory in (*sorted(SAMPLE.iterdir()), FIXTURES / "debug")}
EFFORTS = ("fast", "default", "best")
TOLERANCE = 0.01
"""Output sizes differ slightly between zstd releases."""


def measure_sizes(directory):
    with tempfile.TemporaryDirectory() as scratch:
        return {
            effort: multidiff.encode(directory, Path(scratch, effort), effort=effort).archive_size for effort in EFFORTS
        }


@pytest.mark.parametrize("name", DIRECTORIES)
def test_sizes_match_pinned_values(name):
    assert measure_sizes(DIRECTORIES[name]) == pytest.approx(json.loads(PINNED.read_text())[name], rel=TOLERANCE)


if __name__ == "__main__":
    PINNED.write_text(
        json.dumps({name: measure_sizes(directory) for name, directory in DIRECTORIES.items()}, indent=1) + "\n"
    )
