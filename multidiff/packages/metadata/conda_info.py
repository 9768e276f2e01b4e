"""The file lists in the `info` directory of a conda package."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from multidiff.packages.metadata.conda_record import PACKAGE_HASH, SIZE, CondaRecord
from multidiff.packages.metadata.file_list import FileList, ListedFile
from multidiff.packages.metadata.record import Record, check_line_count


class CondaPaths(CondaRecord):
    """It has each file's hash and size, and the placeholder that an installer replaces with the prefix."""

    glob = description = "info/paths.json"
    _path_pattern = re.compile(r"(?:.*/)?info/paths\.json", re.DOTALL)
    _new_entry_fields = (PACKAGE_HASH, SIZE)

    @staticmethod
    def _get_entries(document: Any) -> list[dict[str, Any]]:
        return document["paths"]

    @staticmethod
    def _parse_file_entry(entry: Mapping[str, Any]) -> ListedFile:
        digest, placeholder = entry.get(PACKAGE_HASH), str(entry.get("prefix_placeholder") or "")
        return ListedFile(
            entry["_path"], digest and "sha256", bytes.fromhex(digest or ""), entry.get(SIZE), placeholder
        )


class CondaFiles(FileList):
    """One path on each line. Installers read it if there is no `paths.json`."""

    glob = description = "info/files"
    max_size = Record.max_size
    _path_pattern = re.compile(r"(?:.*/)?info/files", re.DOTALL)

    def _parse_contents(self, contents: bytes) -> list[ListedFile]:
        check_line_count(contents, self.description)
        lines = contents.decode(errors="surrogateescape").split("\n")
        self._lines = [(line, self._parse_line(line.replace("\0", "").strip())) for line in lines]
        return [file for _, file in self._lines if file.name]

    def _parse_line(self, line: str) -> ListedFile:
        return ListedFile(line)

    def apply_edits(self, changed: Mapping[str, Path], added: Mapping[str, Path], removed: Collection[str]) -> bytes:
        """New lines go first, since the last line may lack a line ending."""
        lines = [self._get_name(path) for path in added if path not in self.files]
        lines += (line for line, file in self._lines if not file.name or self._get_key(file.name) not in removed)
        return "\n".join(lines).encode(errors="surrogateescape")


class CondaPrefixFiles(CondaFiles):
    """The files that contain a prefix placeholder. A line is a path, or a placeholder, a mode and a path."""

    glob = description = "info/has_prefix"
    is_complete = False
    _path_pattern = re.compile(r"(?:.*/)?info/has_prefix", re.DOTALL)

    def _parse_line(self, line: str) -> ListedFile:
        *placeholder, name = (field.strip("\"'") for field in re.split(r" (?:text|binary) ", line, maxsplit=1))
        return ListedFile(name, prefix_placeholder="".join(placeholder))
