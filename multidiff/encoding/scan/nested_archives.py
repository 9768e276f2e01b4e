"""Detects nested archives, tarballs and packages, whose code cannot be scanned without unpacking them."""

import re

ZIP, MULTIDIFF, OTHER = "zip", "multidiff", "other"
_HEADER_SIZE = 512
_OTHER_SIGNATURES = (
    rb"\x1f\x8b\x08",  # gzip
    rb"\xfd7zXZ\0",
    rb"\x28\xb5\x2f\xfd",  # zstd
    rb"\x04\x22\x4d\x18",  # LZ4
    rb"BZh[1-9]1AY&SY",
    rb"LZIP\x01",
    rb"7z\xbc\xaf",
    rb"Rar!\x1a\x07",
    rb"MSCF\0\0\0\0",  # cabinet
    rb"hsqs.{24}\x04\0",  # squashfs
    rb"07070[12][0-9A-Fa-f]{104}",  # cpio
    rb"\xed\xab\xee\xdb",  # rpm
    rb"!<arch>\ndebian-binary",
    rb".{257}ustar[ \0]",
)
_SIGNATURES_BY_KIND = {ZIP: rb"PK\x03\x04", MULTIDIFF: rb"\x89MDIFF\r\n", OTHER: b"|".join(_OTHER_SIGNATURES)}
_SIGNATURE_PATTERN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (kind.encode(), signature) for kind, signature in _SIGNATURES_BY_KIND.items()), re.DOTALL
)


def detect_archive_kind(data: memoryview) -> str | None:
    """Return the kind of archive that `data` is, or None if it is not an archive."""
    match = _SIGNATURE_PATTERN.match(data[:_HEADER_SIZE])
    return match.lastgroup if match else None
