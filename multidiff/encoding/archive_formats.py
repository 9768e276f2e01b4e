"""Helpers for reading zip and tar files, which the encoder and the package formats share."""

import errno
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import zstandard

from multidiff.runtime.errors import Malformed
from multidiff.runtime.wheels.zip_headers import ZIP64_FIELD_ID

_EXTRA_FIELD_HEADER = struct.Struct("<HH")
_FORMAT_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, zstandard.ZstdError),
    *(struct.error, EOFError, RuntimeError, ValueError, OverflowError),
)


@contextmanager
def convert_format_errors() -> Iterator[None]:
    """Raise Malformed for every exception with which the archive and compression libraries report damage."""
    try:
        yield
    except _FORMAT_ERRORS as error:
        raise Malformed("it is truncated" if isinstance(error, EOFError) else str(error)) from error
    except OSError as error:
        # A negative offset gives EINVAL, and invalid gzip or bzip2 data gives no errno.
        if error.errno not in (errno.EINVAL, None):
            raise
        raise Malformed(error.strerror or str(error)) from error


def remove_zip64_field(extra: bytes) -> bytes:
    """Return a zip header's `extra` fields without the one that holds 64-bit sizes and offsets."""
    return filter_extra_fields(extra, lambda field_id: field_id != ZIP64_FIELD_ID)


def filter_extra_fields(extra: bytes, is_kept: Callable[[int], bool]) -> bytes:
    fields = []
    while len(extra) >= _EXTRA_FIELD_HEADER.size:
        field_id, size = _EXTRA_FIELD_HEADER.unpack_from(extra)
        field, extra = extra[: _EXTRA_FIELD_HEADER.size + size], extra[_EXTRA_FIELD_HEADER.size + size :]
        if is_kept(field_id):
            fields.append(field)
    return b"".join(fields)
