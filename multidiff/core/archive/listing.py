"""Listing and naming members. An entry's name is `FILE-CONTAINER-TARGET.SUFFIX`, and is also valid on Windows."""

import numpy as np

from multidiff.core.archive.opening import Archive
from multidiff.core.language import I64, U8, Bytes, Span, Struct, Words, constant, helper, kernel
from multidiff.core.language.primitives import (
    address_of,
    atomic_add,
    attempt,
    compare_and_swap,
    copy,
    fail,
    local,
    local_span,
    struct_at,
)
from multidiff.core.storage.index import ArchiveIndex, get_row_range
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct, allocate_zeros, release_arena
from multidiff.core.support.failures import require
from multidiff.core.support.text import MAX_DECIMAL_LENGTH, format_decimal
from multidiff.core.support.words import bit_length, hash_word, mix_hash
from multidiff.runtime import limits
from multidiff.runtime.schema import DIRECTORY, NONE

_MAX_STEM_LENGTH, _MAX_TARGET_LENGTH, _MAX_SUFFIX_LENGTH = 160, 60, 8
_MAX_ADDED_LENGTH = _MAX_STEM_LENGTH + _MAX_TARGET_LENGTH + _MAX_SUFFIX_LENGTH + 2 * MAX_DECIMAL_LENGTH
_IS_UNPORTABLE = np.array([byte < 0x20 or byte in b'<>:"/\\|?*' for byte in range(0x80)])
_UNDERSCORE, _DASH, _DOT, _NUL, _ANY_TARGET = map(constant, (b"_", b"-", b".", b"\0", b"any"))
_LOWER_CASE = bytes(range(256)).lower()


class ListedMember(Struct):
    name: Bytes
    """A NUL follows the name in memory."""
    file: int
    entry: int


class Listing(Struct):
    arena: Arena
    members: Span[ListedMember]
    entry_names: Bytes
    """The names of all entries in index order, each followed by a NUL."""
    size: int


class _NameSet(Struct):
    """A hash set of names, which ignores ASCII case."""

    names: Span[Bytes]
    duplicate_counts: Words
    """The number of duplicates of each name so far."""


@helper
def _find_slot(name_set: _NameSet, name: Bytes) -> int:
    """Return the slot that holds `name`, or else the empty slot in which to insert it."""
    digest = 0
    for byte in name:
        digest = mix_hash(digest, _LOWER_CASE[byte])
    slot = hash_word(digest, bit_length(len(name_set.names) - 1))
    while name_set.names[slot]:
        stored_name, common_length = name_set.names[slot], 0
        while (
            common_length < min(len(stored_name), len(name))
            and _LOWER_CASE[stored_name[common_length]] == _LOWER_CASE[name[common_length]]
        ):
            common_length += 1
        if common_length == len(stored_name) == len(name):
            break
        slot = (slot + 1) & (len(name_set.names) - 1)
    return slot


@helper
def _get_character_size(text: Bytes) -> int:
    """Return the size of the UTF-8 character at the start of `text`, or 0 if the encoding is invalid."""
    first = text[0]
    if first < 0x80:
        return 1
    size = 0 if first < 0xC2 or first > 0xF4 else 2 if first < 0xE0 else 3 if first < 0xF0 else 4
    min_byte = 0xA0 if first == 0xE0 else 0x90 if first == 0xF0 else 0x80
    max_byte = 0x9F if first == 0xED else 0x8F if first == 0xF4 else 0xBF
    for byte_index in range(1, size):
        if byte_index == len(text) or not min_byte <= text[byte_index] <= max_byte:
            return 0
        min_byte, max_byte = 0x80, 0xBF
    return size


@helper
def _append_bytes(listing: Listing, text: Bytes) -> None:
    copy(text, listing.entry_names[listing.size :])
    listing.size += len(text)


@helper
def _append_portable(listing: Listing, text: Bytes, max_length: int) -> None:
    while text:
        size = _get_character_size(text)
        character = text[:size] if size > 1 or (size == 1 and not _IS_UNPORTABLE[text[0]]) else _UNDERSCORE
        max_length -= len(character)
        if max_length < 0:
            return
        _append_bytes(listing, character)
        text = text[len(character) :]


@helper
def _append_number(listing: Listing, number: int) -> None:
    _append_bytes(listing, _DASH)
    _append_bytes(listing, format_decimal(number, local_span(U8, MAX_DECIMAL_LENGTH)))


@helper
def _get_directory_length(name: Bytes) -> int:
    size = len(name)
    while size and name[size - 1] != ord("/"):
        size -= 1
    return size


@helper
def _name_entry(listing: Listing, name_set: _NameSet, index: ArchiveIndex, file: int, entry: int) -> Bytes:
    entries, file_name, start = index.entries, index.strings[index.files.name[file]], listing.size
    _append_bytes(listing, file_name[: _get_directory_length(file_name)])
    _append_portable(listing, file_name[_get_directory_length(file_name) :], _MAX_STEM_LENGTH)
    _append_number(listing, entries.container[entry] - get_row_range(index.containers.file, file)[0])
    _append_bytes(listing, _DASH)
    target = _ANY_TARGET if entries.target[entry] == NONE else index.strings[entries.target[entry]]
    _append_portable(listing, target if target else _ANY_TARGET, _MAX_TARGET_LENGTH)
    stem_end, first_slot = listing.size, NONE
    while True:
        _append_bytes(listing, _DOT)
        _append_portable(listing, index.strings[entries.suffix[entry]], _MAX_SUFFIX_LENGTH)
        name = listing.entry_names[start : listing.size]
        slot = _find_slot(name_set, name)
        if not name_set.names[slot]:
            name_set.names[slot] = name
            _append_bytes(listing, _NUL)
            return name
        first_slot, listing.size = slot if first_slot == NONE else first_slot, stem_end
        name_set.duplicate_counts[first_slot] += 1
        _append_number(listing, name_set.duplicate_counts[first_slot] + 1)


@helper
def _fill_listing(listing: Listing, index: ArchiveIndex, scratch: Arena) -> None:
    files, containers, entries = index.files, index.containers, index.entries
    max_members, capacity, name_set = len(files.name) + len(entries.container), 0, local(_NameSet)
    for container in entries.container:
        capacity += len(index.strings[files.name[containers.file[container]]]) + _MAX_ADDED_LENGTH
    require(
        capacity <= limits.MAX_INDEX_SIZE + limits.MAX_MEMBERS * _MAX_ADDED_LENGTH,
        "the entry names need {} bytes, which exceeds the limit",
        capacity,
    )
    listing.entry_names, listing.members = (
        allocate_span(listing.arena, U8, capacity),
        allocate_span(listing.arena, ListedMember, max_members),
    )
    name_set.names = allocate_zeros(scratch, Bytes, 2 << bit_length(max_members))
    name_set.duplicate_counts = allocate_zeros(scratch, I64, len(name_set.names))
    for name in files.name if entries.container else files.name[:0]:
        name_set.names[_find_slot(name_set, index.strings[name])] = index.strings[name]
    count = entry = 0
    for file in range(len(files.name)):
        member = listing.members[count]
        member.name, member.file, member.entry = index.strings[files.name[file]], file, NONE
        count += files.type[file] != DIRECTORY
        while entry < len(entries.container) and containers.file[entries.container[entry]] == file:
            member = listing.members[count]
            member.name, member.file, member.entry = _name_entry(listing, name_set, index, file, entry), file, entry
            count, entry = count + 1, entry + 1
    listing.members, listing.entry_names = listing.members[:count], listing.entry_names[: listing.size]


@kernel
def get_listing(archive: Archive) -> Listing:
    """Return the listing, which the first call builds. Racing threads each build one, and only one is kept."""
    if not atomic_add(archive.listing, 0, 0):
        arena, scratch = local(Arena), local(Arena)
        listing = allocate_struct(arena, Listing)
        listing.arena = arena
        failure = attempt(_fill_listing, listing, archive.index, scratch)
        release_arena(scratch)
        if failure or compare_and_swap(archive.listing, 0, 0, address_of(listing)):
            release_arena(listing.arena)
        fail(failure)
    return struct_at(Listing, archive.listing[0])
