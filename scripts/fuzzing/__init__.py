"""The fuzzers: `python -m scripts.fuzzing TARGET`. `__main__.py` lists the targets."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent
FUZZ_DIRECTORY = ROOT / "build" / "fuzz"
"""Holds each target's corpus, and every input that crashed."""
