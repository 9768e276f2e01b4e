"""Defines the ELF codec's streams, and the state that its table coders share."""

from typing import Annotated

from multidiff.core.codecs.serializing.fields import code_varint
from multidiff.core.codecs.serializing.object_file import ObjectSerializer
from multidiff.core.language import Span, Struct, Words, helper
from multidiff.core.language.primitives import is_encoding
from multidiff.core.support.sorting import count_below, sort_words
from multidiff.core.support.words import decode_zigzag, encode_zigzag, extract_low_bits

(
    UNPARSED,
    DERIVED,
    SECTIONS,
    SECTION_SIZES,
    SYMBOLS,
    SYMBOL_NAMES,
    SYMBOL_VALUES,
    RELOCATIONS,
    RELOCATION_OFFSETS,
    UNWIND,
    UNWIND_ADDRESSES,
    ATTRIBUTES,
    ATTRIBUTE_OFFSETS,
) = range(13)
"""DERIVED holds deltas that are zero unless the file has an unusual layout."""

SECTION_SIZE, SYMBOL_SIZE = 64, 24
_INDEX_BITS = 24


class ElfFunction(Struct):
    size: int
    unwind_address: int


class ElfSerializer(ObjectSerializer):
    function_count: int
    last_function: int
    function_keys: Words
    """Sort keys: each function's address in the high bits, and its index in `functions` in the low bits."""
    functions: Span[ElfFunction]
    last_attributes: Annotated[Words, 256]
    scratch: Words


@helper
def add_function(serializer: ElfSerializer, address: int, size: int, unwind_address: int) -> None:
    count = serializer.function_count
    if count < min(len(serializer.functions), 1 << _INDEX_BITS) and 0 <= address < (1 << (63 - _INDEX_BITS)):
        serializer.function_keys[count] = (address << _INDEX_BITS) | count
        serializer.functions[count].size, serializer.functions[count].unwind_address = size, unwind_address
        serializer.function_count += 1


@helper
def sort_functions(serializer: ElfSerializer) -> None:
    sort_words(serializer.function_keys[: serializer.function_count])


@helper
def get_function(serializer: ElfSerializer, rank: int) -> tuple[int, int, int]:
    """Return the address, the size and the unwind record's address of the function at `rank` in address order."""
    if not 0 <= rank < serializer.function_count:
        return 0, 0, 0
    key = serializer.function_keys[rank]
    function = serializer.functions[extract_low_bits(key, _INDEX_BITS)]
    return key >> _INDEX_BITS, function.size, function.unwind_address


@helper
def code_function_rank(serializer: ElfSerializer, stream: int, address: int) -> tuple[int, int]:
    """Code the first function at or after `address` by its rank. Return its address and size."""
    rank = (
        count_below(serializer.function_keys[: serializer.function_count], address << _INDEX_BITS)
        if is_encoding()
        else 0
    )
    serializer.last_function += decode_zigzag(
        code_varint(serializer, stream, encode_zigzag(rank - serializer.last_function))
    )
    function_address, size, _ = get_function(serializer, serializer.last_function)
    return function_address, size
