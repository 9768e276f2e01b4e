"""The results of `pack`, `thin` and `unpack`."""

from dataclasses import dataclass
from pathlib import Path

NOT_PACKED = "it is not packed"
IS_STORE = "it is a store, which holds only the device code of other libraries"


@dataclass(frozen=True)
class Staying:
    """Device code that remains unchanged in a file: its size in bytes, and the reason."""

    size: int
    reason: str


@dataclass(frozen=True)
class Outcome:
    """The result for one library or program."""

    name: str
    """The path relative to the wheel or directory, or the file name if the file itself was the input."""
    original_size: int
    size: int
    reason: str | None = None
    """Why the file was not packed, thinned or unpacked; None if it was."""
    staying: tuple[Staying, ...] = ()
    """The device code that `pack` could not move, or that `thin` could not drop, by reason."""
    closed_size: int = 0
    """The bytes of device code that were archived in vendor-compressed form, and so barely shrink."""
    dropped_size: int = 0
    """The bytes of device code that were dropped because they are for other GPUs."""
    is_emptied: bool = False
    """All of the file's device code was for other GPUs."""
    store: str | None = None
    """The relative path of the store that now holds the file's device code, which `size` then excludes."""
    difference: str | None = None
    """For a file that was packed, how the result differs from its original or from what was requested."""
    load_time_code: tuple[Staying, ...] = ()
    """The packed device code that the loader rebuilds when the file is loaded, not on first use, by reason."""
    is_removed: bool = False
    """`thin` removed the file and the links to it, since it is all code for other GPUs."""
    removable_size: int = 0
    """The bytes that `remove_files=True` would have saved. In a compressed package, they are compressed bytes."""

    @property
    def unmoved_size(self) -> int:
        """The total size of `staying`."""
        return sum(code.size for code in self.staying)


@dataclass(frozen=True)
class Packed:
    """The result for one input of `pack`, `thin` or `unpack`. `path` is the output."""

    path: Path
    original_size: int
    size: int
    libraries: tuple[Outcome, ...]
    """For a wheel or a directory, only the files with device code are listed."""
    dropped_signatures: tuple[str, ...] = ()
    """The signatures of a wheel's RECORD, which the rewrite invalidated."""
    added: tuple[str, ...] = ()
    """The relative paths of the stores that were added."""
    is_one_file: bool = False
    """The input is neither a wheel nor a directory, and `libraries` has only its outcome."""
    removed: tuple[str, ...] = ()
    """The relative paths of the stores that were removed because no library needs them."""
    unopened: tuple[str, ...] = ()
    """The archives in the input, such as tarballs, whose contents were not examined."""
