"""Permission bits for extracted files."""

from pathlib import Path

PERMISSION_BITS = 0o777
READ_AND_WRITE = 0o666


def probe_permitted_mode(staging: Path) -> int:
    """Return the bits that the umask or a default ACL allows in `staging`. `os.umask` would change the umask."""
    probe = staging / "probe"
    probe.mkdir()
    try:
        return probe.stat().st_mode & PERMISSION_BITS
    finally:
        probe.rmdir()
