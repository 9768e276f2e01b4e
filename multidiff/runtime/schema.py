"""The tables of the index. The encoder, the core and the runtime all take the layout from this module.

Tables and columns are stored in this order. An archive whose format version is below a column's `since` lacks that
column, and every row then has the column's `default`.
"""

from enum import IntEnum

from . import limits

FORMAT_VERSION = 3
NONE = -1
REGULAR, LINK, DIRECTORY = FILE_TYPES = range(3)
CONTAINER_KINDS = 7
PINNINGS = 3
COMPRESSIONS = 4
CODEC_SLOTS = 32


class FileType(IntEnum):
    REGULAR = REGULAR
    LINK = LINK
    DIRECTORY = DIRECTORY


class Column:
    """A column whose values are below `end`: an integer, or the size of `strings`, `blobs` or the named table."""

    def __init__(
        self,
        name: str,
        end: int | str | None,
        *,
        minimum: int = 0,
        is_delta_coded: bool = False,
        since: int = 1,
        default: int = 0,
    ) -> None:
        self.name, self.end, self.minimum, self.since, self.default = name, end, minimum, since, default
        self.is_delta_coded = is_delta_coded
        """Whether the column is stored as the differences between consecutive rows."""


_SIZE_BOUND = limits.MAX_FILE_SIZE + 1
_FLAG_BOUND = 2
_UNBOUNDED = None

TABLES = {
    "blocks": (
        Column("parent", "blocks", minimum=NONE, is_delta_coded=True),
        Column("target", "strings", minimum=NONE),
        Column("stored_size", _SIZE_BOUND),
        Column("size", limits.MAX_BLOCK_SIZE + 1, minimum=1),
        Column("checksum", _UNBOUNDED),
        Column("digest_low", _UNBOUNDED),
        Column("digest_high", _UNBOUNDED),
        Column("base", "bases", minimum=NONE, since=2, default=NONE),
        Column("origin", _SIZE_BOUND, is_delta_coded=True, since=2),
    ),
    "pieces": (
        Column("blob", "pieces", is_delta_coded=True),
        Column("block", "blocks", is_delta_coded=True),
        Column("offset", _SIZE_BOUND),
        Column("size", _SIZE_BOUND, minimum=1),
    ),
    "usage": (
        Column("blob", "pieces", is_delta_coded=True),
        Column("codec", CODEC_SLOTS),
        Column("size", _SIZE_BOUND),
    ),
    "files": (
        Column("name", "strings", is_delta_coded=True),
        Column("type", len(FILE_TYPES)),
        Column("mode", 0o10000),
        Column("blob", "blobs", minimum=NONE, is_delta_coded=True),
        Column("link", "strings", minimum=NONE),
        Column("target", "strings", minimum=NONE),
        Column("family", limits.MAX_MEMBERS, minimum=NONE, is_delta_coded=True),
        Column("guessed", _FLAG_BOUND),
        Column("examined", _FLAG_BOUND, since=2),
        Column("label", "strings", minimum=NONE, since=2, default=NONE),
    ),
    "containers": (
        Column("file", "files", is_delta_coded=True),
        Column("kind", CONTAINER_KINDS),
        Column("offset", _SIZE_BOUND, is_delta_coded=True),
        Column("size", _SIZE_BOUND),
        Column("image", _SIZE_BOUND, is_delta_coded=True),
        Column("inner_size", _SIZE_BOUND),
        Column("shell", "blobs", minimum=NONE, is_delta_coded=True),
        Column("pinned", PINNINGS, since=2),
    ),
    "entries": (
        Column("container", "containers", is_delta_coded=True),
        Column("target", "strings", minimum=NONE),
        Column("family", limits.MAX_MEMBERS, minimum=NONE, is_delta_coded=True),
        Column("suffix", "strings"),
        Column("blob", "blobs", minimum=NONE, is_delta_coded=True),
        Column("position", _SIZE_BOUND),
        Column("stored_size", _SIZE_BOUND),
        Column("size", _SIZE_BOUND),
        Column("compression", COMPRESSIONS),
        Column("opened", _FLAG_BOUND),
        Column("idle", _FLAG_BOUND, since=2),
        Column("recipe", "blobs", minimum=NONE, is_delta_coded=True, since=2, default=NONE),
        Column("slow", _FLAG_BOUND, since=2),
    ),
    "needs": (
        Column("file", "files", is_delta_coded=True, since=2),
        Column("needed", "files", since=2),
    ),
    "bases": (
        Column("name", "strings", since=2),
        Column("size", _UNBOUNDED, since=2),
        Column("digest_low", _UNBOUNDED, since=2),
        Column("digest_high", _UNBOUNDED, since=2),
    ),
}
"""In every table except `blocks`, `files` and `bases`, the first column is the row's owner, in ascending order."""
