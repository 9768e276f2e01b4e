"""Builds the outline of a bitcode module, and splits a large module into pieces.

A module that is split is first outlined one piece at a time. Each piece is then encoded with the outline of the whole
module.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from multidiff.core.codecs.bitcode import items as layout
from multidiff.core.codecs.bitcode import outline
from multidiff.core.codecs.bitcode.skeleton import hash_records
from multidiff.core.language import get_dtype
from multidiff.encoding.arrays import Array, copy_with_padding
from multidiff.encoding.codecs.bitcode.parsing import NO_PROLOGUE, ParsedBitcode, read_items
from multidiff.runtime.limits import MIB
from multidiff.runtime.ranges import Bytes, Range

_READ_AHEAD_SIZE = 4 * MIB


@dataclass
class Outline:
    entities: list[Array]
    """The rows of the module's entities, indexed by entity kind."""


class PieceContext(NamedTuple):
    """The module-level state that the encoder of one piece needs."""

    outline: Outline
    prologue: Array
    bodies_before: int
    metadata_before: int
    values_before: int


class OutlineBuilder:
    def __init__(self) -> None:
        self._state = outline.OutlineState()
        self._counts = np.asarray(self._state.counts)
        self._lists = np.zeros((0, outline.KIND_COUNT), get_dtype(outline.Entity))
        self._names: list[Array] = []
        self._strings = b""
        self._prologue = NO_PROLOGUE
        self._body_count = 0
        self.outline = Outline([])

    @property
    def next_context(self) -> PieceContext:
        """The context of the next piece to be added."""
        counts = self._counts.tolist()
        return PieceContext(
            self.outline, self._prologue, self._body_count, counts[outline.METADATA], counts[outline.VALUES]
        )

    def add_piece(self, parsed: ParsedBitcode) -> None:
        state, used_rows = self._state, int(self._counts.max())
        required_rows = used_rows + outline.compute_max_entity_count(parsed.items, len(parsed.blobs))
        if required_rows > len(self._lists):
            resized = np.zeros((required_rows + required_rows // 2, outline.KIND_COUNT), self._lists.dtype)
            resized[:used_rows] = self._lists[:used_rows]
            self._lists = resized
        blobs, roles = copy_with_padding(parsed.blobs.data), np.empty(len(parsed.items), np.uint8)
        state.entities, state.strings_size = self._lists, 0  # type: ignore[assignment]
        self._body_count += outline.collect_entities(parsed.items, len(self._prologue), blobs, roles, state)
        if state.strings_size:
            self._strings = blobs[state.strings_start :][: state.strings_size].tobytes()
        self._names.append(parsed.global_names)
        prologue = np.empty(layout.MAX_PROLOGUE // 2, np.int64)
        self._prologue = prologue[: outline.extract_prologue(parsed.items, prologue)]

    def finish_outline(self) -> None:
        lists = [self._lists[:count, kind].copy() for kind, count in enumerate(self._counts)]
        outline.hash_names(np.concatenate(self._names), self._strings, lists[outline.VALUES])
        for rows in lists[: outline.BODIES]:
            _disambiguate_hashes(rows["digest"])
        self.outline.entities = lists


def extract_skeleton(data: Bytes, context: object) -> bytes:
    items = read_items(data, context.prologue if isinstance(context, PieceContext) else NO_PROLOGUE).items
    record_hashes = np.empty(len(items) // layout.OPERANDS, np.uint8)
    return record_hashes[: hash_records(items, record_hashes)].tobytes()


def split_module(
    read_range: Callable[[Range], bytes], size: int, split_offsets: list[int], max_piece_size: int
) -> list[tuple[Range, PieceContext]]:
    """Split a module into pieces that end shortly after the offsets in `split_offsets`.

    Return an empty list if the module cannot be parsed in pieces of at most `max_piece_size` bytes.
    """
    builder, pieces, start = OutlineBuilder(), [], 0
    for split_offset in [*split_offsets, size]:
        if split_offset <= start:
            continue
        context, window_size = builder.next_context, split_offset - start + _READ_AHEAD_SIZE
        while True:
            parsed = read_items(
                read_range(Range(start, min(window_size, size - start))), context.prologue, split_offset - start
            )
            if parsed.is_valid:
                break
            if window_size >= min(max_piece_size, size - start):
                return []
            window_size = min(2 * window_size, max_piece_size)
        if parsed.size % 4:
            return []
        pieces.append((Range(start, parsed.size), context))
        builder.add_piece(parsed)
        start += parsed.size
    builder.finish_outline()
    return pieces


def _disambiguate_hashes(hashes: Array) -> None:
    """Make equal hashes distinct, in place, by adding each one's rank among its duplicates."""
    order = np.argsort(hashes, kind="stable")
    sorted_hashes = hashes[order]
    hashes[order] += np.arange(len(sorted_hashes)) - np.searchsorted(sorted_hashes, sorted_hashes)
