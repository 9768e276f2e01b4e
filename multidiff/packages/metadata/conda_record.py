"""The JSON file in `conda-meta` that lists the files of one installed conda package."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

from multidiff.packages.metadata.file_list import FileList, ListedFile, hash_file
from multidiff.runtime.limits import MIB

INSTALLED_HASH, PACKAGE_HASH, SIZE = "sha256_in_prefix", "sha256", "size_in_bytes"


class CondaRecord(FileList):
    glob = "conda-meta/*.json"
    description = "conda-meta record"
    max_size = 256 * MIB
    _path_pattern = re.compile(r"(?:.*/)?conda-meta/[^/]+\.json", re.DOTALL)
    _new_entry_fields: ClassVar[tuple[str, ...]] = (PACKAGE_HASH, INSTALLED_HASH, SIZE)

    @staticmethod
    def _get_entries(document: Any) -> list[dict[str, Any]]:
        return (document.get("paths_data") or {}).get("paths", [])

    @staticmethod
    def _parse_file_entry(entry: Mapping[str, Any]) -> ListedFile:
        """The size is the one before prefix replacement, so only the installed hash can be checked."""
        digest = entry.get(INSTALLED_HASH)
        return ListedFile(entry["_path"], digest and "sha256", bytes.fromhex(digest or ""))

    def _parse_contents(self, contents: bytes) -> list[ListedFile]:
        """A file that is not a valid record lists nothing."""
        try:
            self._text = contents.decode()
            document = json.loads(self._text)
            files = [ListedFile(name) for name in document.get("files", ())]
            for entry in self._get_entries(document):
                files.append(ListedFile(entry["_path"]) if _is_link(entry) else self._parse_file_entry(entry))
            is_valid = all(
                isinstance(value, list) for value in (document.get("files", []), self._get_entries(document))
            )
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return []
        return files if is_valid and all(isinstance(file.name, str) and "\0" not in file.name for file in files) else []

    def apply_edits(self, changed: Mapping[str, Path], added: Mapping[str, Path], removed: Collection[str]) -> bytes:
        document, changed = json.loads(self._text), {**changed, **added}
        names, entries = document.get("files", []), self._get_entries(document)
        names[:] = (name for name in names if self._get_key(name) not in removed)
        entries[:] = (entry for entry in entries if self._get_key(entry["_path"]) not in removed)
        for name in (self._get_name(path) for path in added if path not in self.files):
            names.append(name)
            entries.append({"_path": name, "path_type": "hardlink"} | dict.fromkeys(self._new_entry_fields))
        updates = [(entry, contents) for entry in entries if (contents := changed.get(self._get_key(entry["_path"])))]
        old_sizes = {contents: entry.get(SIZE) for entry, contents in updates if not _is_link(entry)}
        for entry, contents in updates:
            # Some builders record the size of a link itself, and others that of its target.
            if SIZE in entry and (not _is_link(entry) or entry[SIZE] == old_sizes.get(contents, entry[SIZE])):
                entry[SIZE] = contents.stat().st_size
            _update_hashes(entry, contents)
        return self._format_document(document).encode(errors="backslashreplace")

    def _format_document(self, document: object) -> str:
        """Keep the installer's formatting: conda indents by two spaces, and mamba by four."""
        indentation = re.match(r"\{(\r?\n)([ \t]*)", self._text)
        separators = None if indentation or '": ' in self._text else (",", ":")
        indent = indentation[2] if indentation else None
        text = json.dumps(document, indent=indent, separators=separators, ensure_ascii=self._text.isascii())
        return text.replace("\n", indentation[1] if indentation else "\n") + self._text[len(self._text.rstrip()) :]


def _is_link(entry: Mapping[str, Any]) -> bool:
    return entry.get("path_type") == "softlink"


def _update_hashes(entry: dict[str, Any], contents: Path) -> None:
    """A package hash that differs from the installed hash describes the file before prefix replacement, and stays."""
    digest = hash_file(contents, "sha256").hex()
    if PACKAGE_HASH in entry and entry[PACKAGE_HASH] == entry.get(INSTALLED_HASH, entry[PACKAGE_HASH]):
        entry[PACKAGE_HASH] = digest
    if INSTALLED_HASH in entry:
        entry[INSTALLED_HASH] = digest
