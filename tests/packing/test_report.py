"""Tests the progress output of `pack`, and its report on the code that it could not shrink."""

import gzip
import time

import pytest

import multidiff
from multidiff.cli import feedback
from multidiff.runtime.cli.text import format_size
from tests.builders import FIXTURES, ZSTD, build_fatbin, build_fatbin_entry, read_cubin, write_tree
from tests.hosts import FATBIN, START

UNWRAPPED = 'CONTAINER(unit0, ".rodata", 8) CONTAINER(unit1, ".rodata", 8) FATBIN(unit2)'
USED = START % "print_container(unit0); print_container(unit1); print_container(unit2)"


@pytest.mark.parametrize("movable", [0, 6])
def test_unmovable_bytes_are_reported_by_reason(cli, hosts, tmp_path, movable):
    source = UNWRAPPED + "".join(f" FATBIN(unit{3 + n})" for n in range(movable)) + USED
    output = cli("pack", hosts.build(tmp_path / "host", [FATBIN] * (3 + movable), source=source), "-o", "out", "--fast")
    assert ("left as it is" in output.stderr) == (not movable)
    assert f"{format_size(2 * len(FATBIN))} of device code stays: it is embedded in other data" in output.stderr
    assert f"{format_size(len(FATBIN))} of device code stays: host code or a symbol" in output.stderr


def test_directory_report_counts_all_unmovable_code(hosts, tmp_path):
    tiny = build_fatbin(build_fatbin_entry(80, read_cubin(80)[:4000]))
    files = {"k.o": (FIXTURES / "containers/bundle.o").read_bytes(), "k.fatbin": FATBIN, "text": b"text"}
    files["tiny.so"] = hosts.build(tmp_path / "tiny", [tiny]).read_bytes()
    result = multidiff.pack(write_tree(tmp_path / "in", files), tmp_path / "out", effort="fast")
    unmoved_sizes = {outcome.name: outcome.unmoved_size for outcome in result.libraries}
    assert unmoved_sizes.pop("k.o") > 1000 and unmoved_sizes == {"k.fatbin": len(FATBIN), "tiny.so": len(tiny)}


def test_fast_reports_code_left_compressed(cli, hosts, tmp_path):
    level_19_fatbin = build_fatbin(build_fatbin_entry(80, read_cubin(80), flags=ZSTD, level=19))
    host = hosts.build(tmp_path / "host", [level_19_fatbin, *[FATBIN] * 4])
    assert "since --fast does not decompress zstd level 19" in cli("pack", host, "-o", "fast", "--fast").stderr
    assert "kept as the vendor" not in cli("pack", host, "-o", "default").stderr


def test_progress_lines_are_printed_without_terminal(capsys, monkeypatch):
    with feedback.show_progress("pack") as progress:
        progress(1, 4)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(feedback, "SECONDS_BETWEEN_LINES", 0.01)
    with feedback.show_progress("pack") as progress:
        progress(1, 4)
        deadline, output = time.monotonic() + 30, ""
        while "pack: 25% after 0:" not in output and time.monotonic() < deadline:
            time.sleep(0.01)
            output += capsys.readouterr().err
    assert "pack: 25% after 0:" in output and "\r" not in output


def test_code_rebuilt_at_load_is_reported_by_pack_and_inspect(cli, hosts, tmp_path):
    source = (
        " ".join(f"FATBIN(unit{index})" for index in range(4))
        + START % "static const void *volatile used; used = &unit0_wrapper"
    )
    host = hosts.build(tmp_path / "host", [FATBIN] * 4, source=source)
    (file,) = multidiff.inspect(host).largest
    assert file.load_time_code
    packed, inspected = cli("pack", host, "-o", "out", "--fast").stderr, cli("inspect", host).stdout.decode()
    for code in file.load_time_code:
        assert f"{format_size(code.size)} is rebuilt at load: {code.reason}" in packed
        assert "REBUILT AT LOAD" in inspected and f"{code.size:,}" in inspected


def test_directory_with_unopened_archive_is_not_reported_to_lack_code(cli, tmp_path):
    write_tree(tmp_path / "in", {"release.gz": gzip.compress(FATBIN)})
    stderr = cli("thin", "in", "--arch", "9.0", "-o", "out").stderr
    assert "not opened: release.gz" in stderr and "no CUDA or HIP code" not in stderr
