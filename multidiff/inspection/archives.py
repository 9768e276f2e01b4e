"""Describes multidiff archives, packed files and stores from their indexes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from multidiff.encoding.scan.inputs import InputFile
from multidiff.inspection.model import InspectedFile, TargetCode
from multidiff.runtime import stores
from multidiff.runtime.catalog import Catalog, MemberId
from multidiff.runtime.containers.model import Container
from multidiff.runtime.errors import Malformed, MultidiffError, escape_text
from multidiff.runtime.reader import Reader
from multidiff.runtime.schema import NONE
from multidiff.runtime.targets.compatibility import Code, get_file_code


def describe_archive(file: InputFile) -> list[InspectedFile]:
    """Describe the files in the archive `file` at their original sizes."""
    with Reader(file.path) as reader:
        # Reading the index alone would not detect a truncated archive.
        reader.check_envelope()
        return list(_describe_catalog(Catalog(reader.index), file.name))


def list_archived_codes(file: InputFile) -> list[TargetCode]:
    """List the code in a packed file or a nested archive. A target's stored bytes are divided by entry size."""
    with _rename_in_errors(file), Reader(file.path) as reader:
        catalog = Catalog(reader.index)
        codes = [code for member in _describe_catalog(catalog, file.name) for code in member.codes]
        stored_sizes = catalog.costs
    totals: Counter[str] = Counter()
    for entry in codes:
        totals[entry.code.target] += entry.decompressed_size
    shares = (
        stored_sizes[entry.code.target] * entry.decompressed_size // (totals[entry.code.target] or 1) for entry in codes
    )
    return [entry._replace(stored_size=share) for entry, share in zip(codes, shares, strict=True)]


def describe_stores(host_files: Sequence[InputFile]) -> dict[InputFile, InspectedFile]:
    """Describe the stores in `host_files` and their libraries, paired by key: extracted files have temporary names."""
    keys, memberships = {}, {}
    for file in host_files:
        with suppress(Malformed):
            if membership := stores.read_membership(file.map()):
                memberships[file] = membership
            elif store := stores.read_store(file.map()):
                keys[file] = store.key
    store_paths, present_members = {key: str(file.path) for file, key in keys.items()}, set(memberships.values())
    descriptions = {}
    for file in (*memberships, *keys):
        store_path = store_paths.get(memberships[file].key) if file in memberships else None
        with _rename_in_errors(file), Reader(file.path, 0, store_path) as reader:
            catalog = Catalog(reader.index)
            codes = [
                code._replace(stored_size=0)
                for index, member in enumerate(_describe_catalog(catalog, file.name))
                if (keys.get(file), index) not in present_members
                for code in member.codes
            ]
            store_sizes = {target: size for target, size in catalog.costs.items() if target} if file in keys else None
        descriptions[file] = InspectedFile(
            file.name, file.size, None, codes, is_library=not store_sizes, is_packed=True, store_sizes=store_sizes
        )
    return descriptions


def list_container_codes(
    container: Container, container_index: int, families: Sequence[object], stub_flags: Sequence[int]
) -> Iterator[TargetCode]:
    """Yield the entries of `container` that have a target. `families` and `stub_flags` have one item per entry."""
    for entry, size, family, is_stub in zip(
        container.entries, container.entry_stored_sizes, families, stub_flags, strict=True
    ):
        if entry.target:
            yield TargetCode(Code(entry.target, entry.suffix), family, container_index, size, entry.size, bool(is_stub))


@contextmanager
def _rename_in_errors(file: InputFile) -> Iterator[None]:
    """Replace the temporary path of an extracted `file` with its name in the package."""
    try:
        yield
    except MultidiffError as error:
        error.args = (str(error).replace(escape_text(file.path), escape_text(file.name), 1),)
        raise


def _describe_catalog(catalog: Catalog, archive_name: str) -> Iterator[InspectedFile]:
    index = catalog.index
    for file_index, name in enumerate(catalog.file_names):
        size, family = int(index.file_sizes[file_index]), index.files.family[file_index]
        codes: list[TargetCode] = []
        containers = index.get_rows("containers", file_index)
        for container_index, row in enumerate(containers):
            entries = index.get_rows("entries", row)
            families = [(archive_name, index.entries.family[entry]) for entry in entries]
            stub_flags = [index.entries.idle[entry] for entry in entries]
            codes += list_container_codes(catalog.get_container(row), container_index, families, stub_flags)
        if target := catalog.get_target(MemberId(file_index)):
            remaining_size = size - sum(code.stored_size for code in codes)
            code = get_file_code(target, name.endswith(".bc"))
            codes.append(TargetCode(code, (archive_name, family), None, remaining_size, remaining_size))
        is_library = bool(containers and index.containers.offset[containers[0]] and family == NONE)
        yield InspectedFile(f"{archive_name}/{name}", size, None, codes, is_library)
