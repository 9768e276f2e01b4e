"""Parses sizes with decimal and binary unit suffixes."""

import os

from . import kernels


def parse_size(text: str) -> int | None:
    """Return the bytes that `text` denotes, such as `4096`, `1.5G`, `100 MB` or `2GiB`, or None if it is invalid."""
    size = kernels.parse_size(os.fsencode(text))
    return None if size < 0 else size
