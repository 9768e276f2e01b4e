"""Zip files that are not wheels. `test_wheel.py` covers the compression methods and ZIP64."""

import io
import stat
import struct
import zipfile

import pytest

import multidiff
from tests.builders import read_tree, write_tree
from tests.hosts import FATBIN
from tests.packages.samples import TWO_FATBINS, list_targets, thin_to_sm80
from tests.wheels import WHEEL_NAME, add_wheel_metadata, assert_record_is_valid, make_wheel, read_wheel

OWNER_FIELD = struct.pack("<HHBBIBI", 0x7875, 11, 1, 4, 1234, 4, 56)
CENTRAL_TIMES, LOCAL_TIMES = struct.pack("<HHBI", 0x5455, 5, 3, 99), struct.pack("<HHBII", 0x5455, 9, 3, 99, 77)


def build_zip(files, modes=None):
    """Like Info-ZIP, it writes the access time only in local headers, and UTF-8 names without the flag."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = b"archive comment"
        for name, data in files.items():
            info = zipfile.ZipInfo(name.replace("\u00e9", "@@"), (2020, 2, 3, 4, 5, 6))
            mode = stat.S_IFDIR | 0o755 if name.endswith("/") else stat.S_IFREG | 0o755
            info.external_attr, info.comment = (modes or {}).get(name, mode) << 16, b"member comment"
            info.extra = LOCAL_TIMES + OWNER_FIELD
            archive.writestr(info, data, zipfile.ZIP_DEFLATED)
            info.extra = CENTRAL_TIMES + OWNER_FIELD
    return stream.getvalue().replace(b"@@.so", "\u00e9.so".encode())


def describe_headers(path):
    data, fields = path.read_bytes(), ("filename", "flag_bits", "date_time", "external_attr", "extra", "comment")
    with zipfile.ZipFile(path) as archive:
        headers = [archive.comment]
        for info in archive.infolist():
            local_size = sum(struct.unpack_from("<HH", data, info.header_offset + 26))
            headers.append([data[info.header_offset + 30 :][:local_size], *(getattr(info, name) for name in fields)])
    return headers


def test_only_the_contents_of_libraries_change(tmp_path):
    files = {"z/": b"", "z/\u00e9.so": FATBIN, "z/link.so": "\u00e9.so".encode(), "../a.so": FATBIN, "/b.txt": b"text"}
    modes = {"z/\u00e9.so": stat.S_IFREG | 0o4711, "z/link.so": stat.S_IFLNK | 0o777}
    source = write_tree(tmp_path / "work", {"in.zip": build_zip(files, modes)}) / "in.zip"
    result = thin_to_sm80(source, tmp_path / "work/out.zip")
    assert [(outcome.name, outcome.reason) for outcome in result.libraries] == [
        ("../a.so", None),
        ("z/\u00e9.so", None),
    ]
    assert describe_headers(result.path) == describe_headers(source)
    assert set(read_tree(tmp_path)) == {"work/in.zip", "work/out.zip"}
    assert list_targets(result.path) == ["sm_80"]
    multidiff.verify(result.path, against=source, arch="8.0")


def test_an_environment_keeps_its_record_and_unpacks_to_the_same_members(store_libraries, tmp_path):
    files = {"site/": b"", **{f"site/{name}": data for name, data in add_wheel_metadata(store_libraries).items()}}
    source = write_tree(tmp_path, {"in.zip": build_zip(files)}) / "in.zip"
    packed = multidiff.pack(source, tmp_path / "packed.zip", effort="fast")
    members = read_wheel(packed.path)
    assert_record_is_valid({name.removeprefix("site/"): data for name, data in members.items() if data})
    with zipfile.ZipFile(packed.path) as archive:
        assert OWNER_FIELD in archive.getinfo(packed.added[0]).extra and "site/demo/multidiff.libs/" in members
    unpacked = multidiff.unpack(packed.path, tmp_path / "unpacked.zip").path
    assert read_wheel(unpacked) == files and describe_headers(unpacked) == describe_headers(source)


def test_a_wheel_in_a_zip_file_is_rewritten(tmp_path):
    data = build_zip({WHEEL_NAME: make_wheel(io.BytesIO(), TWO_FATBINS).getvalue()})
    output = thin_to_sm80(write_tree(tmp_path, {"in.zip": data}) / "in.zip", in_place=True).path
    files = read_wheel(io.BytesIO(read_wheel(output)[WHEEL_NAME]))
    assert len(files["demo/a.so"]) < len(FATBIN)
    assert_record_is_valid(files)


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("a.jar", build_zip({"META-INF/KEY.SF": b"", **TWO_FATBINS}), "it is signed by META-INF/KEY.SF"),
        ("a.zip", b"#!/bin/sh\n" + build_zip(TWO_FATBINS), "it has 10 bytes before its first member"),
    ],
    ids=["signed", "prefixed"],
)
def test_a_zip_file_that_a_change_would_break_stays(tmp_path, name, data, reason):
    result = thin_to_sm80(write_tree(tmp_path, {name: data}) / name, tmp_path / "out")
    assert result.path.read_bytes() == data and result.libraries[0].reason.startswith(reason)


def test_damaged_files_and_bombs_are_refused(tmp_path):
    data = build_zip(dict.fromkeys("abc", FATBIN))
    compressed_size, size = struct.unpack_from("<II", data, 18)
    sizes = struct.pack("<II", compressed_size, size)
    cases = {
        "not a zip file": data[:-100],
        "CRC|decompressing": data[:500] + bytes(20) + data[520:],
        "exceeds the limit": data.replace(sizes, struct.pack("<II", compressed_size, 0xFFFFFFF0)),
        "members overlap": data.replace(sizes, struct.pack("<II", 2 * compressed_size, size)),
    }
    for cause, damaged in cases.items():
        with pytest.raises(multidiff.InputError, match=rf"in\.zip: is not a valid zip file: .*({cause})"):
            thin_to_sm80(write_tree(tmp_path, {"in.zip": damaged}) / "in.zip", tmp_path / "out.zip")
    assert list(read_tree(tmp_path)) == ["in.zip"]
