"""Copying directories with their libraries rewritten, and the checks of output paths."""

import gzip
import io
import os
import resource
import stat
import threading
import zipfile

import pytest

import multidiff
from multidiff.packages.formats import open_package
from multidiff.packing.scheduler import schedule_tasks
from multidiff.packing.settings import Settings
from tests.builders import read_tree, write_tree
from tests.hosts import BUNDLE, FATBIN
from tests.packages.samples import (
    ADDED_PATH,
    LIBRARY_PATH,
    NEW_CONTENTS,
    TWO_FATBINS,
    for_each_command,
    replace_and_add_file,
    run_rewrite,
    thin_to_sm80,
)
from tests.wheels import RECORD, WHEEL_NAME, add_wheel_metadata, assert_record_is_valid, make_wheel, read_wheel


def test_a_copy_keeps_links_and_modes_and_updates_record(files, tmp_path):
    source = write_tree(
        tmp_path / "source", {**add_wheel_metadata(files), "link.so": LIBRARY_PATH, "dangling": "missing"}
    )
    (source / "hard.so").hardlink_to(source / LIBRARY_PATH)
    (source / "empty").mkdir(0o750)
    (source / LIBRARY_PATH).chmod(0o751)
    result = multidiff.pack(source, directory=tmp_path / "out", effort="fast")
    before, after = read_tree(source), read_tree(result.path)
    assert {name for name in after if before[name] != after[name]} == {LIBRARY_PATH, "hard.so", RECORD}
    assert [(outcome.name, outcome.reason) for outcome in result.libraries] == [(LIBRARY_PATH, None), ("hard.so", None)]
    assert (result.path / LIBRARY_PATH).samefile(result.path / "hard.so")
    assert [os.stat(result.path / name).st_mode & 0o777 for name in (LIBRARY_PATH, "empty")] == [0o751, 0o750]
    assert_record_is_valid({name: after[name] for name in add_wheel_metadata(files)})
    with pytest.raises(multidiff.OutputError, match="exists"):
        multidiff.pack(source, result.path)


def test_an_invalid_wheel_in_a_directory_is_copied_and_reported(wheel, tmp_path):
    data, empty_zip = wheel.read_bytes(), io.BytesIO()
    zipfile.ZipFile(empty_zip, "w").close()
    invalid = {"empty.whl": b"", "truncated.whl": data[:5000], "no-record.WHL": empty_zip.getvalue()}
    invalid["damaged.whl"] = data[:5000] + bytes(100) + data[5100:]
    source = write_tree(tmp_path / "in", {**invalid, "valid.whl": data, "directory.whl/a": b""})
    result = thin_to_sm80(source, tmp_path / "out")
    assert read_tree(result.path).items() >= invalid.items()
    assert {outcome.name for outcome in result.libraries if "not a valid wheel" in str(outcome.reason)} == set(invalid)
    assert [outcome.name for outcome in result.libraries if not outcome.reason] == [f"valid.whl/{LIBRARY_PATH}"]


def test_fifos_and_sockets_are_recreated_and_never_opened(tmp_path):
    source = write_tree(tmp_path / "in", {"k.so": FATBIN})
    os.mkfifo(source / "fifo.whl")
    os.mknod(source / "socket", stat.S_IFSOCK | 0o600)
    for result in (thin_to_sm80(source, tmp_path / "out"), thin_to_sm80(source, in_place=True)):
        assert (result.path / "fifo.whl").is_fifo() and (result.path / "socket").is_socket()
        assert (result.path / "k.so").stat().st_size < len(FATBIN)
    with open_package(source) as package:
        assert [file.relative_path for file in package.files] == ["k.so"]
    with pytest.raises(multidiff.InputError, match=r"fifo\.whl: is not a regular file"):
        thin_to_sm80(source / "fifo.whl", in_place=True)


@for_each_command
def test_an_unopened_archive_is_not_said_to_have_no_device_code(cli, tmp_path, command):
    archives = {"a.gz": gzip.compress(FATBIN), "b.deb": b"!<arch>\ndebian-binary   "}
    archives["c.7z"] = b"7z\xbc\xaf" + FATBIN
    write_tree(tmp_path / "in", archives)
    make_wheel(tmp_path / WHEEL_NAME, archives)
    inputs = ["in", WHEEL_NAME, *(f"in/{name}" for name in archives)]
    report = cli(*command, *inputs, "-C", "out").stderr
    assert "no CUDA or HIP code" not in report and report.count("not opened") >= len(inputs)


def test_a_list_of_inputs_gives_a_list_of_results(tmp_path):
    source = write_tree(tmp_path / "in", TWO_FATBINS)
    results = thin_to_sm80((source / name for name in TWO_FATBINS), directory=tmp_path / "out")
    assert [result.path for result in results] == [tmp_path / "out/a.so", tmp_path / "out/b.so"]
    with pytest.raises(multidiff.InputError, match="no inputs"):
        thin_to_sm80([], in_place=True)


@for_each_command
def test_a_refusal_names_the_cause_and_writes_nothing(cli, wheel, tmp_path, command):
    files = {"bad.whl": wheel.read_bytes()[:5000], "existing": b"data", "a/k.so": FATBIN, "b/k.so": BUNDLE, "to-b": "b"}
    files |= {"pkg/lib/k.so": FATBIN, "pkg/lib/lib/k.so": BUNDLE, "top/k.so": FATBIN, "top/inner/k.so": "../k.so"}
    write_tree(tmp_path, files)
    for message, arguments in {
        "missing: No such file": "a/k.so missing -C new",
        "bad.whl: is not a valid wheel": "a/k.so bad.whl -C new",
        "existing: exists": "a/k.so -o existing",
        "new/: is a directory": "a/k.so -o new/",
        "b: is a directory": "a/k.so -o b -f",
        "--output takes one input": "a/k.so existing -o new",
        "both be written as k.so": "a/k.so b/k.so -C new",
        "existing: is the input": "existing -C . -f",
        "a/inside: is the input or is inside it": "a -o a/inside",
        "pkg/lib: is the input": "pkg/lib -o pkg -f",
        "b/k.so: is the input": "a/k.so b -C b -f",
        "to-b/k.so: is the input": "a/k.so b -C to-b -f",
        "top/k.so: is the input": "top/inner -o top -f",
    }.items():
        assert message in cli(*command, *arguments.split(), status=1).stderr
        assert read_tree(tmp_path) == files and not (tmp_path / "new").exists()
    assert "is empty" in cli(*command, "a", "-o", "", status=1).stderr


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(FATBIN), len(FATBIN)))


def test_a_full_disk_is_reported_under_the_output_path(cli, files, wheel, tmp_path):
    library = write_tree(tmp_path, {"k.so": files[LIBRARY_PATH]}) / "k.so"
    for source in (library, wheel):
        message = cli("pack", source, "-o", "out", "--fast", status=1, preexec_fn=limit_file_size).stderr
        assert message == "multidiff: out: File too large\n" and os.listdir(tmp_path) == ["k.so"]


def test_a_full_disk_changes_nothing(cli, tmp_path):
    write_tree(tmp_path / "site", files := add_wheel_metadata({"small": FATBIN, "large": FATBIN * 8}))
    process = cli("thin", "site", "--arch", "9.0", "--in-place", status=1, preexec_fn=limit_file_size)
    assert "site: File too large" in process.stderr and read_tree(tmp_path / "site") == files


@pytest.mark.parametrize("destination", [{"directory": "out"}, {"in_place": True}], ids=str)
def test_an_added_file_joins_the_distribution_of_its_libraries(tmp_path, monkeypatch, destination):
    monkeypatch.chdir(tmp_path)
    site = write_tree(tmp_path / "site", {**add_wheel_metadata(TWO_FATBINS), "unlisted.so": FATBIN})
    wheel, site = run_rewrite(replace_and_add_file, [make_wheel(WHEEL_NAME, TWO_FATBINS), site], **destination)
    assert (wheel.added, site.added) == ((ADDED_PATH,), ("added/unlisted.so.shared", ADDED_PATH))
    installed = read_tree(site.path)
    assert (installed.pop("unlisted.so"), installed.pop("added/unlisted.so.shared")) == (NEW_CONTENTS, b"1")
    for result in (read_wheel(wheel.path), installed):
        assert result[ADDED_PATH] == b"2"
        assert_record_is_valid(result)


def test_small_tasks_run_concurrently_and_large_ones_get_every_thread():
    barrier, reports = threading.Barrier(4), []

    def run_task(size, settings):
        settings.progress(1, 2)
        if size < 1000:
            barrier.wait(timeout=30)
        return settings.threads

    sizes = [*[100] * 8, 1 << 30]
    settings = Settings("fast", 4, lambda *report: reports.append(report))
    assert schedule_tasks(run_task, sizes, sizes, settings) == [*[1] * 8, 4]
    assert reports == sorted(reports) and reports[-1] == (sum(sizes), sum(sizes))
