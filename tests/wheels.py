"""Builds wheels, and checks them as installers and package indexes do."""

import base64
import csv
import hashlib
import io
import posixpath
import struct
import subprocess
import sys
import zipfile

RECORD = "demo-1.0.dist-info/RECORD"
WHEEL_NAME = "demo-1.0-py3-none-any.whl"


def format_record_hash(data):
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def add_wheel_metadata(files, format_name='"{}"'.format):
    """Return `files` with their metadata. `format_name` spells a name for its RECORD row."""
    files = {
        **files,
        "demo-1.0.dist-info/METADATA": b"Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
        "demo-1.0.dist-info/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
    }
    rows = [f"{format_name(name)},{format_record_hash(data)},{len(data)}\r\n" for name, data in files.items()]
    return {**files, RECORD: "".join([*rows, f"{RECORD},,\r\n"]).encode()}


def make_wheel(path, files, *format_name):
    """`path` may also be a stream."""
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in add_wheel_metadata(files, *format_name).items():
            member = zipfile.ZipInfo(name, (2020, 2, 3, 4, 5, 6))
            member.external_attr = (0o100755 if data.startswith(b"\x7fELF") else 0o100644) << 16
            wheel.writestr(member, data, zipfile.ZIP_DEFLATED, 1)
    return path


def read_wheel(path):
    with zipfile.ZipFile(path) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


def assert_record_is_valid(files):
    """Every file except RECORD has exactly one row, with the correct hash and size."""
    rows = [row for row in csv.reader(io.StringIO(files[RECORD].decode("utf-8-sig"), newline="")) if row[0] != RECORD]
    actual = [(posixpath.normpath(name.replace("\\", "/")), *fields) for name, *fields in rows]
    expected = [(name, format_record_hash(data), str(len(data))) for name, data in files.items() if name != RECORD]
    assert sorted(actual) == sorted(expected)


def read_zip64_field_sizes(path):
    """Yield the actual and the expected sizes of the ZIP64 fields in each local and central header."""

    def parse_sizes(extra):
        while extra:
            field_id, size = struct.unpack_from("<HH", extra)
            yield from [size] * (field_id == 1)
            extra = extra[4 + size :]

    data = path.read_bytes()
    with zipfile.ZipFile(path) as wheel:
        position = wheel.start_dir
        for member in wheel.infolist():
            *values, name_size, extra_size = struct.unpack_from("<IIHH", data, member.header_offset + 18)
            headers = [(values, data[member.header_offset + 30 + name_size :][:extra_size])]
            *values, name_size, extra_size, comment_size, offset = struct.unpack_from("<IIHHH8xI", data, position + 20)
            headers.append(([*values, offset], data[position + 46 + name_size :][:extra_size]))
            position += 46 + name_size + extra_size + comment_size
            for values, fields in headers:
                expected_size = 8 * values.count(0xFFFFFFFF)
                yield list(parse_sizes(fields)), [expected_size] * bool(expected_size)


def install_with_pip_and_uv(tool, wheel, directory):
    options = ["-q", "--no-index", wheel, "--target"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, directory / "pip"], check=True)
    tool("uv", "pip", "install", "--no-config", "--no-cache", "--python", sys.executable, *options, directory / "uv")
    return directory / "pip", directory / "uv"
