"""Predicts the operands that are derived from other data: the offsets of functions, metadata nodes and names.

Each is XORed with its prediction, which gives zero. XOR is its own inverse, so the reader and the writer call the same
function.
"""

from typing import Annotated

from multidiff.core.codecs.bitcode.items import (
    ALIAS,
    CODE,
    COMDAT,
    COUNT,
    ENTER_BLOCK,
    FUNCTION,
    FUNCTION_HEADER,
    GLOBAL_VARIABLE,
    ID,
    IFUNC,
    METADATA,
    METADATA_INDEX,
    METADATA_INDEX_OFFSET,
    MODULE,
    OPERANDS,
    SYMBOL_TABLE,
    UNABBREVIATED,
    VALUE_NAMES,
    is_metadata_node,
)
from multidiff.core.language import Bytes, Struct, Words, helper, inlined
from multidiff.core.support.words import load_word, store_word

_CAPACITY = 1 << 20
_FUNCTION_ENTRY = 3
_COMDAT_OF_FUNCTION, _COMDAT_OF_VARIABLE = 14, 13
_SYMBOLS_FIELD, _SYMBOL_SIZE = 28, 24


class PositionLog(Struct):
    function_count: int
    named_function_count: int
    node_count: int
    last_node: int
    names_end: int
    comdat_count: int
    global_count: int
    functions: Annotated[Words, _CAPACITY]
    nodes: Annotated[Words, _CAPACITY]
    # A name is packed as its offset in the string table, with its size in the high 32 bits.
    comdats: Annotated[Words, _CAPACITY]
    global_names: Annotated[Words, _CAPACITY]
    global_codes: Annotated[Bytes, _CAPACITY]


@helper
def clear_position_log(position_log: PositionLog) -> None:
    position_log.function_count = position_log.named_function_count = position_log.node_count = (
        position_log.last_node
    ) = 0
    position_log.names_end = position_log.comdat_count = position_log.global_count = 0


@helper
def _xor_name(position_log: PositionLog, item: Words, is_stored: bool) -> None:
    code, count, operands = item[CODE], item[COUNT], item[OPERANDS:]
    field = (
        _COMDAT_OF_FUNCTION if code == FUNCTION_HEADER else _COMDAT_OF_VARIABLE if code == GLOBAL_VARIABLE else count
    )
    comdat = operands[field] if field < count else 0
    predicted = position_log.comdats[comdat - 1] if 0 < comdat <= position_log.comdat_count else position_log.names_end
    offset, size = operands[0], operands[1]
    operands[0] ^= predicted & 0xFFFFFFFF
    operands[1] ^= predicted >> 32
    if is_stored:
        offset, size = operands[0], operands[1]
    name = (offset & 0xFFFFFFFF) | ((size & 0x7FFFFFFF) << 32)
    if not predicted >> 32:
        position_log.names_end = (offset + size) & 0xFFFFFFFF
    if code == COMDAT and position_log.comdat_count < _CAPACITY:
        position_log.comdats[position_log.comdat_count] = name
        position_log.comdat_count += 1
    elif position_log.global_count < _CAPACITY:
        position_log.global_names[position_log.global_count], position_log.global_codes[position_log.global_count] = (
            name,
            code,
        )
        position_log.global_count += 1


@inlined
def xor_derived_operands(position_log: PositionLog, block: int, item: Words, start: int, is_stored: bool) -> None:
    """XOR the derived operands of `item`, which starts at bit `start`. `is_stored` is True if they are in XORed
    form.
    """
    code, count = item[CODE], item[COUNT]
    if item[ID] < UNABBREVIATED:
        if item[ID] == ENTER_BLOCK and code == FUNCTION and position_log.function_count < _CAPACITY:
            # Word offsets count from the magic, which is one word before the piece.
            position_log.functions[position_log.function_count] = (start >> 5) + 1
            position_log.function_count += 1
    elif block == MODULE and count >= 2 and code in (GLOBAL_VARIABLE, FUNCTION_HEADER, COMDAT, ALIAS, IFUNC):
        _xor_name(position_log, item, is_stored)
    elif block == VALUE_NAMES and code == _FUNCTION_ENTRY and count == 2:
        if position_log.named_function_count < position_log.function_count:
            item[OPERANDS + 1] ^= position_log.functions[position_log.named_function_count]
            position_log.named_function_count += 1
    elif block == METADATA and code == METADATA_INDEX_OFFSET:
        position_log.node_count, position_log.last_node = 0, -1
    elif block == METADATA and code == METADATA_INDEX:
        for node in range(1, count if count == position_log.node_count else 0):
            item[OPERANDS + node] ^= position_log.nodes[node]
    elif block == METADATA and is_metadata_node(code) and position_log.node_count < _CAPACITY:
        position_log.nodes[position_log.node_count], position_log.last_node = start - position_log.last_node, start
        position_log.node_count += 1


@helper
def xor_symbol_table(position_log: PositionLog, block: int, blob: Bytes) -> None:
    """XOR the names in a symbol table blob. It lists functions, variables, aliases and ifuncs in that order, with two
    name fields per symbol.
    """
    if block != SYMBOL_TABLE or len(blob) < _SYMBOLS_FIELD + 8:
        return
    symbols = load_word(blob, _SYMBOLS_FIELD)
    position, count = symbols & 0xFFFFFFFF, symbols >> 32
    if count != position_log.global_count or not _SYMBOLS_FIELD + 8 <= position <= len(blob) - count * _SYMBOL_SIZE:
        return
    for code in (FUNCTION_HEADER, GLOBAL_VARIABLE, ALIAS, IFUNC):
        for global_index in range(count):
            if position_log.global_codes[global_index] == code:
                for field in (position, position + 8):
                    store_word(blob, field, load_word(blob, field) ^ position_log.global_names[global_index])
                position += _SYMBOL_SIZE
