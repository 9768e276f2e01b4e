"""Applies and serializes the rules that produce a capsule's entries."""

from multidiff.core.codecs.cubin.state import INSTRUCTION_SIZE, MAX_ENTRY_SIZE, MAX_LINKS, RULES, CubinSerializer, Rule
from multidiff.core.codecs.serializing.fields import code_varint
from multidiff.core.codecs.stream_set import read_byte, write_byte
from multidiff.core.language import Bytes, helper, inlined
from multidiff.core.language.primitives import copy, is_encoding
from multidiff.core.support.failures import require
from multidiff.core.support.words import load_word, store_word

LAST_INSTRUCTION = 8 * INSTRUCTION_SIZE
_MAX_COVERED_COUNT = 511
_MAX_LINK_WIDTH = 32
_MERCURY_UNIT = 16


@inlined
def read_linked_bits(code: Bytes, covered_count: int, source: int, width: int) -> int:
    """Return `width` bits at bit `source`. `code` is padded, and starts with the instructions that the entry covers."""
    start = (source >= LAST_INSTRUCTION) * max(covered_count - 1, 0) * INSTRUCTION_SIZE
    return (load_word(code, start + ((source % LAST_INSTRUCTION) >> 3)) >> (source & 7)) & ((1 << width) - 1)


@inlined
def add_at_bit(entry: Bytes, bit: int, amount: int) -> None:
    store_word(entry, bit >> 3, load_word(entry, bit >> 3) + (amount << (bit & 7)))


@inlined
def apply_rule(rule: Rule, code: Bytes, entry: Bytes) -> None:
    """Write the entry that `rule` produces. The bytes after the entry may be overwritten."""
    copy(rule.template, entry)
    for link in rule.links[: rule.link_count]:
        add_at_bit(entry, link.destination, read_linked_bits(code, rule.covered_count, link.source, link.width))


@helper
def _code_rule_byte(serializer: CubinSerializer, byte: int) -> int:
    if not is_encoding():
        return read_byte(serializer, RULES)
    write_byte(serializer, RULES, byte)
    return byte


@helper
def code_rule(serializer: CubinSerializer, rule: Rule) -> None:
    sizes = code_varint(serializer, RULES, (rule.size << 2) | (rule.mercury_size // _MERCURY_UNIT))
    rule.size, rule.mercury_size = sizes >> 2, (sizes & 3) * _MERCURY_UNIT
    if not rule.size:
        rule.covered_count = 1
        return
    rule.covered_count, rule.link_count = (
        code_varint(serializer, RULES, rule.covered_count),
        code_varint(serializer, RULES, rule.link_count),
    )
    is_valid = 0 < rule.size <= MAX_ENTRY_SIZE and 0 <= rule.covered_count <= _MAX_COVERED_COUNT
    require(
        is_valid and 0 <= rule.link_count <= MAX_LINKS,
        "capsule: invalid rule of size {} with {} links",
        rule.size,
        rule.link_count,
    )
    for position in range(rule.size):
        rule.template[position] = _code_rule_byte(serializer, rule.template[position])
    for link in rule.links[: rule.link_count]:
        link.source, link.width = _code_rule_byte(serializer, link.source), _code_rule_byte(serializer, link.width)
        link.destination = code_varint(serializer, RULES, link.destination)
        require(
            link.width <= _MAX_LINK_WIDTH and link.destination < 8 * rule.size,
            "capsule: invalid link of width {} to bit {}",
            link.width,
            link.destination,
        )
