"""A test is skipped if a tool lacks a feature, but never because the test's own input is invalid."""

import os

import pytest

from tests.tools import Tools


@pytest.fixture
def limited_tools(tool, tmp_path, monkeypatch):
    """Provides a compiler that is installed, but has no C library for AArch64 and no libFuzzer."""
    script = f'case "$*" in *aarch64*|*fuzzer*) echo "not found" >&2; exit 1;; esac; exec {tool.find("cc")} "$@"'
    (tmp_path / "clang-22").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "clang-22").chmod(0o755)
    (tmp_path / "good.c").write_text("int main(void) { return 0; }")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("MULTIDIFF_REQUIRE_TOOLS", raising=False)
    return Tools()


@pytest.mark.parametrize("options", ["--target=aarch64-linux-gnu", "-target aarch64-linux-gnu", "-fsanitize=fuzzer"])
def test_missing_compiler_feature_skips(limited_tools, tmp_path, monkeypatch, options):
    with pytest.raises(pytest.skip.Exception, match="does not work here: not found"):
        limited_tools("clang-22", *options.split(), "good.c", cwd=tmp_path)
    monkeypatch.setenv("MULTIDIFF_REQUIRE_TOOLS", "1")
    with pytest.raises(pytest.fail.Exception):
        limited_tools("clang-22", *options.split(), "good.c", cwd=tmp_path)


def test_invalid_source_fails(limited_tools, tmp_path):
    (tmp_path / "bad.c").write_text("nonsense")
    with pytest.raises(AssertionError, match=r"bad\.c"):
        limited_tools("clang-22", "-shared", "bad.c", cwd=tmp_path)
