"""Validation stamps: small private files that record the state in which a cache entry was last verified.

The modification time of a stamp is the last use of its entry.
"""

from multidiff.core.language import U8, Bytes, kernel
from multidiff.core.language.primitives import address_of, local_span
from multidiff.core.support.words import are_bytes_equal
from multidiff.core.system import files
from multidiff.core.system.files import FileStatus
from multidiff.core.system.ownership import is_private
from multidiff.core.system.portable import NO_FILE, close_file, open_for_reading, read_at

_MAX_STAMP_SIZE = 64


@kernel
def is_stamp_equal(path: Bytes, expected: Bytes, status: FileStatus) -> bool:
    """Return whether `path` is a private regular file that holds exactly `expected`. `status` receives its status."""
    file, actual = open_for_reading(address_of(path)), local_span(U8, _MAX_STAMP_SIZE)
    if file == NO_FILE:
        return False
    is_trusted = files.get_file_status(file, status) and status.is_file and is_private(path, status)
    size = read_at(file, 0, actual) if is_trusted else 0
    close_file(file)
    return size == len(expected) and are_bytes_equal(actual[:size], expected)


@kernel
def write_stamp(path: Bytes, stamp: Bytes) -> bool:
    files.remove_file(path)
    file = files.create_file(path) if files.may_write(len(stamp)) else NO_FILE
    if file == NO_FILE:
        return False
    is_written = files.write_fully(file, stamp)
    close_file(file)
    return is_written
