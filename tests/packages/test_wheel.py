"""Reading and rewriting wheels."""

import hashlib
import io
import random
import sys
import tracemalloc
import zipfile
import zlib

import pytest
import zstandard

import multidiff
from multidiff.packages.formats import open_package
from multidiff.packages.metadata import record
from tests.builders import read_tree, write_tree
from tests.hosts import FATBIN, select_code
from tests.packages.samples import (
    CONTAINERS,
    LIBRARY_PATH,
    NEW_CONTENTS,
    create_replacer,
    for_each_command,
    run_rewrite,
    thin_to_sm80,
)
from tests.wheels import (
    RECORD,
    WHEEL_NAME,
    add_wheel_metadata,
    assert_record_is_valid,
    format_record_hash,
    install_with_pip_and_uv,
    make_wheel,
    read_wheel,
    read_zip64_field_sizes,
)

ZIP_ZSTANDARD = 93
for_each_method = pytest.mark.parametrize(
    "method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, ZIP_ZSTANDARD], ids=["bzip2", "lzma", "zstd"]
)


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    """`zipfile` has no zstd before Python 3.14, so those members are written as stored bytes and relabelled."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            if method != ZIP_ZSTANDARD:
                archive.writestr(name, data, method)
                continue
            archive.writestr(name, zstandard.compress(data, 19))
            info = archive.getinfo(name)
            info.compress_type, info.file_size, info.CRC = method, len(data), zlib.crc32(data)
            archive.fp.seek(info.header_offset)
            archive.fp.write(info.FileHeader())
    return path


def read_package(path):
    contents = {}
    with open_package(path) as package:
        for file in package.files:
            with package.open_file(file) as stream:
                contents[file.relative_path] = stream.read()
    return contents


def install_with_uv(tool, wheel, site):
    tool("uv", "pip", "install", "--no-config", "--no-cache", "--python", sys.executable, wheel, "-t", site)
    return site


@for_each_command
def test_only_libraries_and_record_change_and_the_wheel_installs(cli, tool, hosts, wheel, tmp_path, command):
    assert f"1 file {command[0][:4]}" in cli(*command, wheel, "-C", "dist").stderr
    path = tmp_path / "dist" / wheel.name
    assert path.stat().st_size < wheel.stat().st_size
    cli(*command, wheel, "-o", "again.whl", "-T", "1")
    assert (tmp_path / "again.whl").read_bytes() == path.read_bytes()
    with zipfile.ZipFile(wheel) as before, zipfile.ZipFile(path) as after:
        pairs = list(zip(before.infolist(), after.infolist(), strict=True))
    for old, new in pairs:
        assert (old.filename, old.date_time, old.external_attr) == (new.filename, new.date_time, new.external_attr)
    changed = [old.filename for old, new in pairs if (old.CRC, old.compress_size) != (new.CRC, new.compress_size)]
    assert changed == [LIBRARY_PATH, RECORD]
    assert_record_is_valid(read_wheel(path))
    for site in install_with_pip_and_uv(tool, path, tmp_path):
        assert hosts.get_registered_code(site / LIBRARY_PATH, MULTIDIFF_ARCH="8.0") == select_code("sm_80", CONTAINERS)


class UnseekableStream(io.BytesIO):
    """Makes `zipfile` write each member's sizes in a data descriptor."""

    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize("output_limit", [4096, zipfile.ZIP64_LIMIT], ids=["zip64 output", "plain output"])
@pytest.mark.parametrize("stream_type", [io.BytesIO, UnseekableStream])
def test_zip64_fields_are_rewritten(tool, files, tmp_path, monkeypatch, output_limit, stream_type):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 4096)
    write_tree(tmp_path, {WHEEL_NAME: make_wheel(stream_type(), files).getvalue()})
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", output_limit)
    path = thin_to_sm80(tmp_path / WHEEL_NAME, directory=tmp_path / "dist").path
    field_sizes = list(read_zip64_field_sizes(path))
    assert all(actual == expected for actual, expected in field_sizes)
    assert any(actual for actual, _ in field_sizes) == (output_limit == 4096)
    installed = install_with_uv(tool, path, tmp_path / "site") / LIBRARY_PATH
    assert installed.read_bytes() == read_wheel(path)[LIBRARY_PATH] != files[LIBRARY_PATH]


@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("demo/k.so", "./{}".format),
        ("demo/k.so", lambda name: name.replace("/", "//")),
        ("demo/k.so", lambda name: name.replace("/", "\\")),
        ("demo/k.so", "demo/../{}".format),
        ("k.so", lambda name: "\ufeff" * (name == "k.so") + f'"{name}"'),
        ('demo/"k",.so', lambda name: '"' + name.replace('"', '""') + '"'),
        ("demo/two\nlines\r.so", '"{}"'.format),
    ],
)
def test_a_record_row_is_updated_reversibly_in_any_spelling(tmp_path, name, format_name):
    wheel = make_wheel(tmp_path / WHEEL_NAME, {name: FATBIN}, format_name)
    original = read_wheel(wheel)
    for path, read_files in ((write_tree(tmp_path / "site", original), read_tree), (wheel, read_wheel)):
        result = read_files(thin_to_sm80(path, in_place=True).path)
        assert len(result[name]) < len(FATBIN)
        assert_record_is_valid(result)
        edited = record.Record(RECORD, result[RECORD])
        contents = write_tree(tmp_path, {"fatbin": FATBIN}) / "fatbin"
        assert edited.apply_edits({name: contents}, {}, ()) == original[RECORD]


@pytest.mark.parametrize(
    "format_row",
    [
        lambda data: "k.so,,",
        lambda data: f"k.so,{format_record_hash(data)},",
        lambda data: f"k.so,{format_record_hash(data)}=,{len(data)}\r\n\r\n",
        lambda data: f'"k.so", "{format_record_hash(data)}", "{len(data)}",extra\n',
        lambda data: f"k.so,sha512={hashlib.sha512(data).hexdigest()},{len(data)}\n",
    ],
    ids=["empty", "no size", "padded", "quoted", "hexadecimal"],
)
def test_record_edits_keep_the_style_of_the_row(tmp_path, format_row):
    write_tree(tmp_path, {"old": FATBIN, "new": NEW_CONTENTS})
    original, new = format_row(FATBIN).encode(), tmp_path / "new"
    edited = record.Record(RECORD, original).apply_edits({"k.so": new}, {"store.so": new}, ())
    assert edited.startswith(b"store.so,sha256=") and edited.endswith(format_row(NEW_CONTENTS).encode())
    assert record.Record(RECORD, edited).apply_edits({"k.so": tmp_path / "old"}, {}, {"store.so"}) == original


def test_a_vendored_record_and_the_enclosing_one_are_both_updated(tmp_path):
    vendored = {f"demo/vendor/{name}": data for name, data in add_wheel_metadata({"k.so": FATBIN}).items()}
    result = read_wheel(thin_to_sm80(make_wheel(tmp_path / WHEEL_NAME, vendored), in_place=True).path)
    assert_record_is_valid(result)
    assert_record_is_valid({name.removeprefix("demo/vendor/"): result[name] for name in vendored})


def test_signatures_of_the_old_record_are_dropped(tmp_path):
    wheel = make_wheel(tmp_path / WHEEL_NAME, {"k.so": FATBIN, f"{RECORD}.jws": b"signed"})
    assert thin_to_sm80(wheel, in_place=True).dropped_signatures == (f"{RECORD}.jws",)
    assert_record_is_valid(read_wheel(wheel))


@for_each_method
def test_members_keep_their_compression_method(tool, tmp_path, method):
    wheel = write_zip(tmp_path / WHEEL_NAME, add_wheel_metadata({"demo/k.so": FATBIN, "demo/empty": b""}), method)
    path = thin_to_sm80(wheel, directory=tmp_path / "dist").path
    with zipfile.ZipFile(path) as archive:
        assert {info.compress_type for info in archive.infolist()} == {method}
    assert path.stat().st_size < wheel.stat().st_size
    assert_record_is_valid(contents := read_package(path))
    if method == ZIP_ZSTANDARD:
        assert (install_with_uv(tool, path, tmp_path / "site") / "demo/k.so").read_bytes() == contents["demo/k.so"]
    else:
        assert read_wheel(path) == contents


@for_each_method
def test_members_are_decompressed_in_bounded_memory(tmp_path, method):
    size = 48 << 20
    wheel = write_zip(tmp_path / WHEEL_NAME, {"zeros": bytes(size)}, method)
    tracemalloc.start()
    try:
        with open_package(wheel) as package:
            (path,) = package.extract_files(tmp_path).values()
        peak_size = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert path.stat().st_size == size and peak_size < size * 2 // 3


@for_each_method
def test_a_damaged_member_is_refused(tmp_path, method):
    wheel = write_zip(
        tmp_path / WHEEL_NAME, add_wheel_metadata({"demo/k.so": random.Random(0).randbytes(5000)}), method
    )
    data = wheel.read_bytes()
    for offset in (39, 44, 2000):
        wheel.write_bytes(data[:offset] + b"\xff" * 8 + data[offset + 8 :])
        with pytest.raises(multidiff.InputError, match=f"{WHEEL_NAME}: is not a valid wheel"):
            thin_to_sm80(wheel, in_place=True)


def test_a_wheel_that_would_grow_is_left_unchanged(tmp_path):
    wheel = make_wheel(tmp_path / WHEEL_NAME, {"k.so": FATBIN})
    incompressible = random.Random(0).randbytes(len(FATBIN) - 1)
    (result,) = run_rewrite(create_replacer(incompressible), wheel, directory=tmp_path / "dist")
    assert result.path.read_bytes() == wheel.read_bytes()
    assert [outcome.reason for outcome in result.libraries] == ["the wheel would be larger afterwards"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"\n" * (12 << 20), "12582912 lines, which exceeds the limit"), (b"x" * (33 << 20), "size 34603008 exceeds")],
    ids=["lines", "size"],
)
def test_a_record_beyond_the_limits_is_refused(tmp_path, contents, message):
    files = {"demo/k.so": FATBIN, RECORD: contents}
    for source in (write_zip(tmp_path / WHEEL_NAME, files), write_tree(tmp_path / "site", files)):
        with pytest.raises(multidiff.InputError, match=message):
            thin_to_sm80(source, in_place=True)


def test_check_metadata_names_each_inconsistent_file(tmp_path):
    files = add_wheel_metadata({"changed": b"old", "resized": b"old", "missing": b"old", "intact": b"old"})
    with open_package(write_zip(tmp_path / WHEEL_NAME, files)) as package:
        assert package.check_metadata() == []
    files |= {"changed": b"new", "resized": b"longer", "unlisted": b""}
    del files["missing"]
    expected = {"changed", "resized", "missing"}
    wheel, site = write_zip(tmp_path / WHEEL_NAME, files), write_tree(tmp_path / "site", files)
    for path, names in ((wheel, {*expected, "unlisted"}), (site, expected)):
        with open_package(path) as package:
            assert {message.partition(":")[0] for message in package.check_metadata()} == names


def test_progress_advances_while_the_wheel_is_extracted_and_compressed(tmp_path):
    fractions, is_compressing = [], []
    wheel = make_wheel(tmp_path / WHEEL_NAME, {f"demo/{index}.so": FATBIN for index in range(8)})

    def record_progress(done, total):
        fractions.append(done / total)
        is_compressing.append(any(tmp_path.rglob("*.compressed")))

    thin_to_sm80(wheel, directory=tmp_path / "dist", threads=1, progress=record_progress)
    while_compressing = {fraction for fraction, is_during in zip(fractions, is_compressing, strict=True) if is_during}
    assert fractions == sorted(fractions) and fractions.index(1) == len(fractions) - 1
    assert len(while_compressing) >= 8 and max(while_compressing) - min(while_compressing) > 0.1
