"""Codes symbol tables, and the hash tables that are derived from the dynamic symbol table."""

from multidiff.core.codecs.elf import state as streams
from multidiff.core.codecs.elf.sections import get_section_address, get_section_size
from multidiff.core.codecs.elf.state import SYMBOL_SIZE, ElfSerializer, add_function, code_function_rank, sort_functions
from multidiff.core.codecs.interface import BlockSegment, Kind
from multidiff.core.codecs.serializing.fields import code_bytes, code_field, load_field, peek_input, store_field
from multidiff.core.codecs.serializing.object_file import SectionRange, code_string_offset, index_strings
from multidiff.core.language import Bytes, Struct, Words, helper
from multidiff.core.language.primitives import fill, local
from multidiff.core.support.words import bit_length, hash_word

_INFO, _SECTION, _VALUE, _SIZE = 4, 6, 8, 16
_FUNCTION, _SECTION_SYMBOL = 2, 3
_MAX_ALIGNMENT = 256
_MAX_NAME_LENGTH = 1 << 12


class _SymbolSeries(Struct):
    """The layout state of either functions or objects. Each symbol usually follows the previous one of its type."""

    end: int
    address_bits: int


@helper
def _predict_address(series: _SymbolSeries) -> int:
    bits = series.address_bits | _MAX_ALIGNMENT
    alignment = bits & -bits
    return (series.end + alignment - 1) & -alignment


@helper
def _get_symbol_name(serializer: ElfSerializer, names: SectionRange, row: int) -> Bytes:
    """Return the name of the symbol at `row`. The name ends at the first NUL, or at the end of the span."""
    start = min(names.start + load_field(serializer, row, 4), names.end)
    return serializer.data[start : min(names.end, start + _MAX_NAME_LENGTH)]


@helper
def _compute_gnu_hash(serializer: ElfSerializer, names: SectionRange, row: int) -> int:
    digest = 5381
    for byte in _get_symbol_name(serializer, names, row):
        if not byte:
            break
        digest = digest * 33 + byte
    return digest & 0xFFFFFFFF


@helper
def _compute_sysv_hash(serializer: ElfSerializer, names: SectionRange, row: int) -> int:
    digest = 0
    for byte in _get_symbol_name(serializer, names, row):
        if not byte:
            break
        digest = (digest << 4) + byte
        digest = (digest ^ ((digest >> 24) & 0xF0)) & 0x0FFFFFFF
    return digest


@helper
def _index_symbols_by_name(serializer: ElfSerializer) -> int:
    """Fill `scratch` with a hash table of the rows of `.symtab`, keyed by name. Return the table's size in bits."""
    table = serializer.sections[Kind.SYMBOLS]
    bits = bit_length((table.end - table.start) // SYMBOL_SIZE) + 2
    fill(serializer.scratch[: 1 << bits], 0xFF)
    for row in range(table.start, table.end - SYMBOL_SIZE + 1, SYMBOL_SIZE):
        digest = _compute_gnu_hash(serializer, serializer.sections[Kind.SYMBOL_NAMES], row)
        serializer.scratch[hash_word(digest, bits)] = row
    return bits


@helper
def code_symbols(serializer: ElfSerializer, segment: BlockSegment) -> int:
    is_dynamic = segment.kind == Kind.DYNAMIC_SYMBOLS
    names_kind = Kind.DYNAMIC_NAMES if is_dynamic else Kind.SYMBOL_NAMES
    string_table = serializer.sections[names_kind]
    index_strings(serializer, names_kind)
    bits, has_functions = _index_symbols_by_name(serializer) if is_dynamic else 0, serializer.function_count > 0
    name_index = section = 0
    functions, objects = local(_SymbolSeries), local(_SymbolSeries)
    row = segment.start
    while row + SYMBOL_SIZE <= segment.start + segment.size:
        offset, name_index = code_string_offset(
            serializer, streams.SYMBOL_NAMES, peek_input(serializer, row, 4), name_index
        )
        store_field(serializer, row, 4, offset)
        code_bytes(serializer, streams.SYMBOLS, row + _INFO, 2)
        kind, section = (
            load_field(serializer, row + _INFO, 1) & 15,
            code_field(serializer, streams.SYMBOLS, row + _SECTION, 2, section),
        )
        static_row = (
            serializer.scratch[hash_word(_compute_gnu_hash(serializer, string_table, row), bits)] if is_dynamic else -1
        )
        is_function, section_bytes = kind == _FUNCTION and section != 0, get_section_size(serializer, section)
        value, size = get_section_address(serializer, section), section_bytes if is_function else 0
        series = functions if is_function else objects
        if static_row >= 0 and load_field(serializer, static_row + _SECTION, 2) == section:
            value, size = load_field(serializer, static_row + _VALUE, 8), load_field(serializer, static_row + _SIZE, 8)
        elif is_function and has_functions:
            value, size = code_function_rank(serializer, streams.SYMBOL_VALUES, peek_input(serializer, row + _VALUE, 8))
        elif value and kind != _SECTION_SYMBOL:
            value, size = max(value, _predict_address(series)), 0
        value = code_field(serializer, streams.SYMBOL_VALUES, row + _VALUE, 8, value)
        size = code_field(serializer, streams.SYMBOL_VALUES, row + _SIZE, 8, size)
        if section:
            series.end, series.address_bits = value + size, series.address_bits | value
        if is_function and value and not has_functions:
            add_function(serializer, value, size, 0)
        row += SYMBOL_SIZE
    if not has_functions:
        sort_functions(serializer)
    return row


@helper
def _predict_gnu_hash(serializer: ElfSerializer, words: Words) -> None:
    bucket_count, first_symbol, filter_size, shift = words[0], words[1], words[2], words[3] & 31
    buckets, table = 4 + 2 * filter_size, serializer.sections[Kind.DYNAMIC_SYMBOLS]
    chains = buckets + bucket_count
    count = min(len(words) - chains, (table.end - table.start) // SYMBOL_SIZE - first_symbol)
    for symbol_index in range(count if bucket_count and filter_size else 0):
        row = table.start + (first_symbol + symbol_index) * SYMBOL_SIZE
        digest = _compute_gnu_hash(serializer, serializer.sections[Kind.DYNAMIC_NAMES], row)
        for bit in (digest & 63, (digest >> shift) & 63):
            words[4 + 2 * ((digest >> 6) % filter_size) + (bit >> 5)] |= 1 << (bit & 31)
        words[chains + symbol_index] = digest | 1
        if not words[buckets + digest % bucket_count]:
            words[buckets + digest % bucket_count] = first_symbol + symbol_index
        else:
            words[chains + symbol_index - 1] &= ~1


@helper
def _predict_sysv_hash(serializer: ElfSerializer, words: Words) -> None:
    bucket_count, table = words[0], serializer.sections[Kind.DYNAMIC_SYMBOLS]
    count = min(len(words) - 2 - bucket_count, (table.end - table.start) // SYMBOL_SIZE)
    for symbol_index in range(1, count if bucket_count else 0):
        row = table.start + symbol_index * SYMBOL_SIZE
        bucket = 2 + _compute_sysv_hash(serializer, serializer.sections[Kind.DYNAMIC_NAMES], row) % bucket_count
        words[2 + bucket_count + symbol_index], words[bucket] = words[bucket], symbol_index


@helper
def code_hash_table(serializer: ElfSerializer, segment: BlockSegment) -> int:
    words, header_size = serializer.scratch[: segment.size // 4], 4 if segment.kind == Kind.GNU_HASH else 2
    if len(words) < header_size:
        return segment.start
    for word in range(len(words)):
        words[word] = (
            code_field(serializer, streams.SYMBOLS, segment.start + 4 * word, 4, 0) if word < header_size else 0
        )
    if segment.kind == Kind.GNU_HASH:
        _predict_gnu_hash(serializer, words)
    else:
        _predict_sysv_hash(serializer, words)
    for word in range(header_size, len(words)):
        code_field(serializer, streams.DERIVED, segment.start + 4 * word, 4, words[word])
    return segment.start + 4 * len(words)
