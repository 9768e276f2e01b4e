"""The interface that every format of linked library or program implements. `registry.py` detects the format."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from ..containers.model import ContainerKind
from ..containers.registry import CONTAINERS
from ..errors import Malformed
from ..formats.elf import Section
from ..ranges import Range
from .edits import Contents, Edits, Extent, RangeCopy, get_contents_size

WORD_SIZE = 8
PAGE_SIZE = 4096
"""The smallest page size of any supported machine."""
CONTAINER_OVERFLOW = "a rebuilt container exceeds a byte range that cannot grow"
FIELD_OVERFLOW = "one of its addresses or offsets overflows its field"
# A container of up to this size has no code, and so needs only word alignment.
_MAX_EMPTY_CONTAINER_SIZE = 256

Patch = tuple[int, Contents]
"""An offset in the original file, and the contents that replace the bytes there."""


@contextmanager
def catch_field_overflow() -> Iterator[None]:
    """Turn a field overflow during layout into Malformed, since any value in the input file may cause one."""
    try:
        yield
    except (struct.error, OverflowError) as error:
        raise Malformed(FIELD_OVERFLOW) from error


class Pointer(NamedTuple):
    """A word that holds an address once the file is loaded."""

    slot: int
    """The address of the word itself."""
    target: int
    relocation: int | None = None
    """The file offset of the relocation that repeats `target`, if there is one."""


class References(NamedTuple):
    """The known references to one container."""

    pointers: list[Pointer]
    is_movable: bool
    """True if wrappers point at the container and nothing else does."""


class ContainerMove(NamedTuple):
    """A container's old byte range in its object file, and its new contents."""

    kind: ContainerKind
    old: Range
    contents: Contents
    is_rebuilt: bool

    @property
    def size(self) -> int:
        return get_contents_size(self.contents)

    @property
    def fits(self) -> bool:
        return self.size <= self.old.size

    @property
    def alignment(self) -> int:
        return int(CONTAINERS[self.kind].ALIGNMENT) if self.size > _MAX_EMPTY_CONTAINER_SIZE else WORD_SIZE


class Layout(Protocol):
    """A new layout of a file, in which all retained code and data keeps its address."""

    patches: list[Patch]
    """The patches, which are written after the copies."""

    @property
    def copies(self) -> list[RangeCopy]: ...

    def finish(self) -> Edits: ...


class LinkedFile(ABC):
    """Addresses are link-time addresses, before relocation. Sections are requested by their ELF names."""

    data: memoryview
    sections: Sequence[Section]
    machine: str | None
    """None unless it is a machine whose code can be searched for addresses."""
    is_program: bool
    is_signed = False

    def find_sections(self, *names: str) -> list[Section]:
        native_names = set(map(self.get_native_name, names))
        return [section for section in self.sections if section.name in native_names and section.size]

    def read_section(self, section: Section) -> memoryview:
        return self.data[section.offset : section.offset + section.size]

    def get_native_name(self, name: str) -> str:
        return name

    @abstractmethod
    def is_truncated(self) -> bool:
        """Return whether the headers describe sections beyond the end of the file, so that no code can be found."""

    @abstractmethod
    def get_file_offset(self, address: int) -> int | None:
        """Return the file offset of the byte that is loaded at `address`."""

    @abstractmethod
    def read_pointer(self, slot: int) -> int:
        """Return the address that the file stores in the word at the address `slot`."""

    @abstractmethod
    def find_relocations(self, slots: Collection[int], targets: Range) -> Iterator[Pointer]:
        """Yield the relocations that fill one of `slots` or point into `targets`."""

    @abstractmethod
    def find_unrelocated_uses(self, starts: set[int], wrapper_slots: Collection[int]) -> Iterator[int]:
        """Yield the exported addresses, and those of `starts` that data or code seems to hold with no relocation."""

    @abstractmethod
    def retarget_pointer(self, pointer: Pointer, target: int) -> Iterator[Patch]: ...

    @abstractmethod
    def find_layout_problem(self) -> str | None:
        """Return why the file cannot be laid out again, or None if it can."""

    @abstractmethod
    def has_trailer(self) -> bool:
        """Return whether unknown data is appended to the file, such as an archive that the program reads."""

    @abstractmethod
    def can_grow(self) -> bool:
        """Return whether containers that wrappers point at can move to a larger range."""

    @abstractmethod
    def compact(self, source: Extent, references: Mapping[ContainerMove, References]) -> Layout:
        """Return the layout with the containers at their new addresses. Raises Malformed."""

    @abstractmethod
    def remove_loader(self, source: Extent, references: Mapping[ContainerMove, References], displaced: int) -> Layout:
        """Like `compact`, for a packed file. The code at the address `displaced` runs first, not the loader."""
