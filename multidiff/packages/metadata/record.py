"""A Python distribution's RECORD: one CSV row for each file, with its hash and size."""

import base64
import binascii
import csv
import hashlib
import io
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from multidiff.packages.metadata.file_list import FileList, ListedFile, hash_file
from multidiff.runtime.errors import require
from multidiff.runtime.limits import MIB

MAX_LINE_COUNT = 500_000
SIGNATURE_SUFFIXES = (".jws", ".p7s")
_BYTE_ORDER_MARK = "\ufeff"
_ALGORITHMS = {name for name in hashlib.algorithms_guaranteed if not name.startswith("shake")}
_FIELDS = re.compile(r'( *"(?:[^"]|"")*+"[^,]*|[^,]*),([^,]*),([^,]*)(.*)', re.DOTALL)
_HASH = re.compile(r"(\w+)=([\w+/-]*)(=*)")
_SIZE = re.compile(r"[0-9]{1,20}")


class _Row(NamedTuple):
    text: str
    """Verbatim, with its line ending."""
    fields: list[str]


class Record(FileList):
    glob = "*.dist-info/RECORD"
    description = "RECORD"
    max_size = 32 * MIB
    _path_pattern = re.compile(r"(?:.*/)?[^/]+\.dist-info/RECORD", re.DOTALL)

    def _parse_contents(self, contents: bytes) -> list[ListedFile]:
        check_line_count(contents)
        text = contents.decode(errors="surrogateescape")
        self._prefix = _BYTE_ORDER_MARK if text.startswith(_BYTE_ORDER_MARK) else ""
        self._rows = list(_split_rows(text.removeprefix(self._prefix)))
        return [_parse_fields(*row.fields) for row in self._rows if row.fields]

    def apply_edits(self, changed: Mapping[str, Path], added: Mapping[str, Path], removed: Collection[str]) -> bytes:
        """New rows go first, since the last row may lack a line ending."""
        first_row = self._rows[0].text
        line_ending = first_row[len(first_row.rstrip("\r\n")) :] or "\n"
        texts = [
            _format_row(self._get_name(path), contents) + line_ending
            for path, contents in added.items()
            if path not in self.files
        ]
        changed = {**changed, **added}
        for row in self._rows:
            key = self._get_key(row.fields[0]) if row.fields else ""
            if key not in removed:
                texts.append(_update_row(row.text, changed[key]) if key in changed else row.text)
        return (self._prefix + "".join(texts)).encode(errors="surrogateescape")


def is_record_or_signature(path: str) -> bool:
    return any(Record.has_path_pattern(path.removesuffix(suffix)) for suffix in SIGNATURE_SUFFIXES)


def count_lines(contents: bytes) -> int:
    return contents.count(b"\n") + contents.count(b"\r") - contents.count(b"\r\n")


def check_line_count(contents: bytes, description: str = Record.description) -> None:
    count = count_lines(contents)
    require(count <= MAX_LINE_COUNT, f"{description} has {count} lines, which exceeds the limit of {MAX_LINE_COUNT}")


def _split_rows(text: str) -> Iterator[_Row]:
    """A quoted name may span lines. Text after a CSV error becomes one row without fields."""
    lines, start = io.StringIO(text, newline=""), 0
    with suppress(csv.Error):
        for fields in csv.reader(lines, skipinitialspace=True):
            yield _Row(text[start : lines.tell()], [field.replace("\0", "") for field in fields])
            start = lines.tell()
    yield _Row(text[start:], [])


def _parse_fields(name: str, hash_field: str = "", size_field: str = "", *extra_fields: str) -> ListedFile:
    size = int(size_field) if _SIZE.fullmatch(size_field.strip()) else None
    match = _HASH.search(hash_field)
    if not match or match[1] not in _ALGORITHMS:
        return ListedFile(name, size=size)
    try:
        digest = bytes.fromhex(match[2]) if _is_hex_digest(match) else base64.urlsafe_b64decode(match[2] + "==")
    except (binascii.Error, ValueError):
        digest = b""
    return ListedFile(name, match[1], digest, size)


def _is_hex_digest(match: re.Match[str]) -> bool:
    """Some distribution packagers write hexadecimal digits where the specification has base64."""
    return len(match[2]) == 2 * hashlib.new(match[1]).digest_size


def _update_row(text: str, contents: Path) -> str:
    """Only the digest and the size change. Quoting, the algorithm and empty fields stay, so the edit is reversible."""

    def format_hash(match: re.Match[str]) -> str:
        algorithm = match[1] if match[1] in _ALGORITHMS else "sha256"
        digest = hash_file(contents, algorithm)
        if algorithm == match[1] and _is_hex_digest(match):
            return f"{algorithm}={digest.hex()}"
        return f"{algorithm}={_encode_digest(digest)}{match[3]}"

    if not (fields := _FIELDS.fullmatch(text)):
        return text
    hash_field = _HASH.sub(format_hash, fields[2], count=1)
    size_field = _SIZE.sub(str(contents.stat().st_size), fields[3], count=1)
    return f"{fields[1]},{hash_field},{size_field}{fields[4]}"


def _encode_digest(digest: bytes) -> str:
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def _format_row(name: str, contents: Path) -> str:
    row = io.StringIO()
    # Only the default line ending makes the writer quote both kinds of line break.
    csv.writer(row).writerow([name, f"sha256={_encode_digest(hash_file(contents, 'sha256'))}", contents.stat().st_size])
    return row.getvalue().removesuffix("\r\n")
