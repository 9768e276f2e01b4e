"""The data in the sections of a PE file that `pack` changes so that Windows can call the loader."""

from multidiff.packing.editing.guard_table import read_guard_table
from multidiff.runtime.errors import require
from multidiff.runtime.hosts.linked import WORD_SIZE
from multidiff.runtime.hosts.pe.file import LinkedPe
from multidiff.runtime.ranges import Range


def check_loader_pointers(original: LinkedPe, actual: LinkedPe) -> list[Range]:
    """Check the first TLS callback and the guard table of `actual`, and return the addresses that may differ.

    Raises Malformed.
    """
    changed = []
    if displaced := actual.find_displaced_tls_callback():
        require(
            displaced == original.find_first_tls_callback(),
            f"its loader calls {displaced.target:#x}, which is not the original's first TLS callback",
        )
        changed.append(Range(displaced.slot, WORD_SIZE))
    if expected := read_guard_table(original):
        table = read_guard_table(actual)
        added_targets = table.list_targets()[len(expected.rows) // expected.row_size :] if table else []
        require(
            table == expected.add_targets(added_targets)
            and all(target >= original.image.options.image_size for target in added_targets),
            "its Control Flow Guard table is not the original's followed by the loader's functions",
        )
        changed.append(expected.location_fields)
    return changed


def check_loader_reachability(file: LinkedPe) -> None:
    """Check that no TLS callback of the packed `file` precedes the loader, and that Windows may call the loader."""
    entry_points = {file.image.options.entry}
    if callback := file.find_first_tls_callback():
        is_loader = file.find_displaced_tls_callback()
        require(is_loader, f"its first TLS callback, at address {callback.target:#x}, is not its loader")
        entry_points.add(callback.target)
    if table := read_guard_table(file):
        missing = min(entry_points.difference(table.list_targets()), default=0)
        require(not missing, f"its Control Flow Guard table lacks its loader's address {missing:#x}")
