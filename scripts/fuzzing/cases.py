"""Defines a fuzz case: a seed that selects a sample and an operation, and edits to the sample's headers and tables.

A case is a few dozen bytes for a sample of any size. libFuzzer therefore wastes no run on a sample's code, a corpus
stays valid when the samples change, and a fault is reproduced from one hexadecimal string.
"""

import random
import struct
from collections.abc import Sequence
from typing import NamedTuple

from scripts.fuzzing.mutation import BOUNDARY_VALUES

_SEED, _EDIT = struct.Struct("<I"), struct.Struct("<II")
_MAX_EDIT_COUNT = 16
MAX_CASE_SIZE = _SEED.size + _MAX_EDIT_COUNT * _EDIT.size


class MutableTable(NamedTuple):
    """A byte range of a sample. A header is a table with one row."""

    start: int
    size: int
    row_size: int = 0
    word_size: int = 8
    """The size of the widest field, in bytes."""


class Edit(NamedTuple):
    """The location and the value have separate seeds, so that each can be mutated independently."""

    location_seed: int
    value_seed: int


class Case:
    def __init__(self, data: bytes) -> None:
        self._seed = data[: _SEED.size].ljust(_SEED.size, b"\0")
        rows = data[_SEED.size :]
        self.edits = [Edit(*row) for row in _EDIT.iter_unpack(rows[: len(rows) // _EDIT.size * _EDIT.size])]
        self.rng = random.Random(_SEED.unpack(self._seed)[0])
        """Makes all random choices other than the edits."""

    def apply_edits(self, data: bytes, tables: Sequence[MutableTable]) -> bytes:
        changed = bytearray(data)
        for edit in self.edits:
            apply_edit(edit, changed, data, tables)
        return bytes(changed)

    def mutate(self, rng: random.Random) -> bytes:
        edits, new_edit = list(self.edits), Edit(rng.getrandbits(32), rng.getrandbits(32))
        action, index = rng.randrange(10), rng.randrange(len(edits) or 1)
        if action < 2:
            return generate_case(rng)
        if action < 6 or not edits:
            edits += Case(generate_case(rng)).edits
        elif action < 8:
            edits[index] = edits[index]._replace(value_seed=new_edit.value_seed)
        else:
            edits[index : index + 1] = [new_edit] * (action == 8)
        return self._seed + b"".join(_EDIT.pack(*edit) for edit in edits[-_MAX_EDIT_COUNT:])


def generate_case(rng: random.Random) -> bytes:
    """Return a case with several edits: most edits have no effect, and their count does not affect the run time."""
    return rng.randbytes(_SEED.size + _EDIT.size * rng.choice((1, 2, 3, 4, 6, 8, 12)))


def apply_edit(edit: Edit, changed: bytearray, original: bytes, tables: Sequence[MutableTable]) -> None:
    location_rng, value_rng = random.Random(edit.location_seed), random.Random(edit.value_seed)
    table = location_rng.choice(tables)
    width = location_rng.choice((1, 2, 4, 4, table.word_size, table.word_size, table.word_size))
    offset = _choose_field(table, width, location_rng)
    row_size = table.row_size or table.size
    row = offset - (offset - table.start) % row_size
    other_row = table.start + value_rng.randrange(table.size // row_size or 1) * row_size
    action = value_rng.randrange(40)
    if action == 0 and value_rng.random() < 0.2:
        del changed[offset:]
    elif action < 2:
        changed += value_rng.choice((b"\0", b"\xff")) * value_rng.choice((1, 64, 5000))
    elif action < 4:
        _overwrite_bytes(changed, row, bytes(row_size))
    elif action < 7:
        _overwrite_bytes(changed, row, original[other_row : other_row + row_size])
        if action == 6:
            _overwrite_bytes(changed, other_row, original[row : row + row_size])
    else:
        old_value, same_column, any_field = (
            int.from_bytes(original[position : position + width], "little")
            for position in (
                offset,
                other_row + offset - row,
                _choose_field(value_rng.choice(tables), width, value_rng),
            )
        )
        value = _choose_value(old_value, (same_column, any_field, len(original)), width, value_rng)
        _overwrite_bytes(changed, offset, (value % 256**width).to_bytes(width, "little"))


def _choose_field(table: MutableTable, width: int, rng: random.Random) -> int:
    return table.start + rng.randrange(table.size // width or 1) * width


def _overwrite_bytes(changed: bytearray, position: int, data: bytes) -> None:
    changed[position : position + len(data)] = data[: max(len(changed) - position, 0)]


def _choose_value(old_value: int, related: Sequence[int], width: int, rng: random.Random) -> int:
    step = rng.choice((1, -1)) * rng.choice((1, 1, 2, 4, 8, 16, 24, 64, 512, 4096, 1 << 16))
    return rng.choice(
        (
            0,
            old_value + step,
            old_value + step,
            old_value ^ 1 << rng.randrange(8 * width),
            rng.randrange(40),
            rng.choice(BOUNDARY_VALUES),
            old_value + (1 << rng.choice((30, 31, 32, 40, 55, 63))),
            rng.choice(related),
            rng.choice(related) + step,
            step,
        )
    )
