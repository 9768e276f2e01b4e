"""Identifies the builds of multidiff that can share a set of structs."""

import hashlib

from multidiff.core.language import get_dtype
from multidiff.runtime.version import __version__


def compute_build_id(*structs: type) -> int:
    """Return a positive 63-bit hash of the version and of the names, types and offsets of the fields of `structs`."""
    description = repr((__version__, [get_dtype(struct) for struct in structs]))
    return int.from_bytes(hashlib.sha256(description.encode()).digest()[:8], "little") >> 1
