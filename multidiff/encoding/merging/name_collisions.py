"""Resolves name collisions between archives: equal files are merged, and different files are an error."""

import hashlib
import stat
from collections.abc import Iterable, Mapping

from multidiff.encoding.merging.staging import StagedFile, check_tree
from multidiff.encoding.scan.decompression import DecompressedPayload
from multidiff.runtime.containers.compression import apply_recipe
from multidiff.runtime.errors import InputError, Malformed, attach_error_path, escape_text
from multidiff.runtime.files.spool import Spool
from multidiff.runtime.ranges import Range, find_uncovered_ranges, read_at, split_into_chunks
from multidiff.runtime.schema import FileType


def deduplicate_files(files: Iterable[StagedFile], spool: Spool) -> list[StagedFile]:
    """Return one file per name, sorted by name. The result does not depend on the order of `files`."""
    by_name: dict[str, StagedFile] = {}
    for file in sorted(files, key=lambda file: (file.name, _is_repacked(file), not file.relative_name)):
        first_file = by_name.setdefault(file.name, file)
        if first_file is not file:
            _require_equal_files(first_file, file, spool)
            # Build jobs may have different umasks, so keep only the permission bits that both files have.
            first_file.mode &= file.mode
    unique_files = list(by_name.values())
    try:
        check_tree(unique_files)
    except Malformed as cause:
        raise InputError(f"the archives' file names do not form one tree: {cause}") from None
    return unique_files


def _require_equal_files(first: StagedFile, second: StagedFile, spool: Spool) -> None:
    if (first.type, first.link) != (second.type, second.link) or not _have_same_bytes(first, second, spool):
        difference = "differs between"
    elif first.type != FileType.DIRECTORY and (first.mode ^ second.mode) & stat.S_IXUSR:
        difference = "is executable in only one of"
    elif first.type != FileType.DIRECTORY and first.label != second.label:
        difference = "has different labels in"
    else:
        return
    raise InputError(
        f"{escape_text(first.name)}: {difference} {first.reader.label} and {second.reader.label}; "
        "to keep both, encode each in a differently named directory"
    )


def _is_repacked(file: StagedFile) -> bool:
    return not all(decompressed.recipe for decompressed in file.holes.values())


def _have_same_bytes(first: StagedFile, second: StagedFile, spool: Spool) -> bool:
    def have_equal_payloads(first_payload: DecompressedPayload, second_payload: DecompressedPayload) -> bool:
        pairs = [
            (first_payload.content, second_payload.content),
            *(
                [(first_payload.recipe, second_payload.recipe)]
                if first_payload.recipe and second_payload.recipe
                else []
            ),
        ]
        return all(spool.read(left) == spool.read(right) for left, right in pairs)

    if first.path.stat().st_size != second.path.stat().st_size:
        return False
    holes = first.holes
    if holes.keys() == second.holes.keys() and all(
        have_equal_payloads(holes[byte_range], second.holes[byte_range]) for byte_range in holes
    ):
        return _hash_file(first, {}) == _hash_file(second, {})
    # Another release or effort decompressed different ranges, so compare the complete recompressed files.
    if _is_repacked(first) or _is_repacked(second):
        return False
    return _hash_file(first, _recompress_holes(first, spool)) == _hash_file(second, _recompress_holes(second, spool))


def _recompress_holes(file: StagedFile, spool: Spool) -> dict[Range, bytes]:
    with file.reader.report_damage(file.name):
        return {
            byte_range: apply_recipe(spool.read(recipe), spool.read(content), byte_range.size)
            for byte_range, (content, recipe, _) in file.holes.items()
            if recipe
        }


def _hash_file(file: StagedFile, hole_contents: Mapping[Range, bytes]) -> bytes:
    digest = hashlib.sha256()
    with attach_error_path(file.path), file.path.open("rb", buffering=0) as staged_file:
        for part in sorted([*hole_contents, *find_uncovered_ranges(hole_contents, file.path.stat().st_size)]):
            for data in (
                [hole_contents[part]]
                if part in hole_contents
                else (read_at(staged_file.fileno(), chunk) for chunk in split_into_chunks(part))
            ):
                digest.update(data)
    return digest.digest()
