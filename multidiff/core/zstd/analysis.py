"""Parsing blocks into their plans and matches, without decoding literals."""

from multidiff.core.language import U8, Bytes, Struct, helper, kernel
from multidiff.core.language.primitives import local, local_span
from multidiff.core.support.cursor import Cursor
from multidiff.core.support.failures import require
from multidiff.core.support.matches import Matches, add_match
from multidiff.core.zstd import literals, sequences
from multidiff.core.zstd.codes import FIELD_COUNT
from multidiff.core.zstd.frame import COMPRESSED, MAX_BLOCK_SIZE, take_block, take_integer
from multidiff.core.zstd.plan import TREE, BlockPlan

_BLOCK_TOO_LARGE = "zstd block size {} exceeds 128 KiB"


class BlockAnalyser(Struct):
    """The caller positions `cursor` at the first block, and calls `start_tables` on `tables`."""

    cursor: Cursor
    tables: sequences.SequenceTables
    plan: BlockPlan
    """The plan of the most recently analysed block."""
    matches: Matches


@helper
def _get_consumed_bytes(before: Bytes, cursor: Cursor) -> Bytes:
    return before[: len(before) - len(cursor.rest)]


@helper
def _analyse_literals(cursor: Cursor, plan: BlockPlan) -> int:
    plan.literals_kind, size_format, count, body = literals.take_literals_section(cursor)
    # A one-byte header uses the high bit of the size format for the literal count.
    plan.size_format = size_format * (literals.get_header_layout(plan.literals_kind, size_format)[0] > 1)
    if plan.literals_kind == COMPRESSED:
        tree_cursor, tree = local(Cursor), local(literals.HuffmanTree)
        tree_cursor.rest = body
        literals.take_tree(tree_cursor, tree)
        plan.tree_depth, plan.descriptions[TREE] = tree.depth, _get_consumed_bytes(body, tree_cursor)
    return count


@helper
def _analyse_sequences(analyser: BlockAnalyser, cursor: Cursor, count: int) -> int:
    """Return the total length of the matches."""
    plan, tables = analyser.plan, analyser.tables
    plan.modes = take_integer(cursor, 1)
    for field in range(FIELD_COUNT):
        before = cursor.rest
        sequences.take_table(cursor, field, plan.modes, tables)
        plan.descriptions[field] = _get_consumed_bytes(before, cursor)
    reader = local(sequences.SequenceReader)
    sequences.start_sequences(reader, tables, cursor.rest, local_span(U8, 8))
    position, matched_size = plan.start, 0
    for sequence_index in range(count):
        literal_length, length, _, offset_value = sequences.read_sequence(reader, tables, sequence_index == count - 1)
        position, matched_size = position + literal_length + length, matched_size + length
        require(position - plan.start <= MAX_BLOCK_SIZE, _BLOCK_TOO_LARGE, position - plan.start)
        add_match(analyser.matches, position - length, length, offset_value)
    sequences.finish_sequences(reader, tables)
    return matched_size


@kernel
def analyse_block(analyser: BlockAnalyser) -> None:
    plan = analyser.plan
    plan.is_last, plan.kind, size, body = take_block(analyser.cursor)
    plan.start = plan.end
    plan.literals_kind = plan.size_format = plan.modes = plan.tree_depth = analyser.matches.count = 0
    if plan.kind == COMPRESSED:
        cursor = local(Cursor)
        cursor.rest = body
        size = _analyse_literals(cursor, plan)
        count = sequences.take_sequence_count(cursor)
        if count:
            size += _analyse_sequences(analyser, cursor, count)
    require(size <= MAX_BLOCK_SIZE, _BLOCK_TOO_LARGE, size)
    plan.end = plan.start + size
