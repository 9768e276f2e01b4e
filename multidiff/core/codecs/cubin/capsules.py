"""Codes `.nv.capmerc`, the data that NVIDIA's Mercury form of a function has in addition to its SASS.

A capsule consists of a header, a bitmap with one bit per entry, and the bytes of the entries whose bit is 0.
"""

from multidiff.core.codecs.cubin.learning import learn_rule, measure_entry
from multidiff.core.codecs.cubin.rules import apply_rule, code_rule
from multidiff.core.codecs.cubin.state import (
    ENTRY_CAPACITY,
    HEADERS,
    INSTRUCTION_SIZE,
    MAX_RULES,
    RANKS,
    RULE_LIST_BITS,
    RUNS,
    CubinSerializer,
    Rule,
    RuleList,
    consume_scan_budget,
    get_code_range,
)
from multidiff.core.codecs.serializing.fields import code_field, code_varint
from multidiff.core.codecs.stream_set import read_varint, write_varint
from multidiff.core.language import U8, U16, U32, Bytes, Ref, helper, inlined
from multidiff.core.language.primitives import copy, is_below, is_encoding, load, local_span, store, unlikely
from multidiff.core.support.arena import allocate_struct, include_padding
from multidiff.core.support.failures import require
from multidiff.core.support.words import are_bytes_equal, hash_word, load_word

_HEADER_SIZE, _COUNT_OFFSET = 12, 8
_DEFAULT_FLAGS = 0xC0000001
_NOP, _OPCODE_MASK = 0x918, 0xFFF
_MAX_RANK = 64
# The mask of the modifiers, excluding the predicates, in an instruction's second word.
_MODIFIERS = 0x1FFFC01FF00
_GUARD_BIT, _TRUE, _ZERO_REGISTER = 12, 7, 255


@inlined
def _find_rule_list(serializer: CubinSerializer, code: Bytes, follows_label: bool) -> RuleList:
    low, high = load_word(code, 0), load_word(code, 8)
    traits = (low & _OPCODE_MASK) << 4 | follows_label << 3 | ((low >> _GUARD_BIT) & 7 == _TRUE) << 2
    traits |= (code[3] == _ZERO_REGISTER) << 1 | (code[4] == _ZERO_REGISTER)
    return serializer.rule_lists[hash_word((traits << 44) | (high & _MODIFIERS), RULE_LIST_BITS)]


@helper
def _trim_trailing_nops(serializer: CubinSerializer, start: int, end: int) -> int:
    consume_scan_budget(serializer, end - start)
    while end > start and load(U16, serializer.data, end - INSTRUCTION_SIZE) & _OPCODE_MASK == _NOP:
        end -= INSTRUCTION_SIZE
    return end


@inlined
def _compute_bitmap_size(count: int) -> int:
    return (count + 31) // 32 * 4


@helper
def _is_regular(capsule: Bytes, instruction_count: int) -> bool:
    """Return whether the entries exactly fill the capsule and cover the instructions, with no trailing label."""
    count, remaining_count = load(U32, capsule, _COUNT_OFFSET), instruction_count
    position = _HEADER_SIZE + _compute_bitmap_size(count)
    for entry_index in range(count):
        if position > len(capsule) or remaining_count <= 0:
            return False
        size, covered_count = 0, 1
        if not (capsule[_HEADER_SIZE + (entry_index >> 3)] >> (entry_index & 7)) & 1:
            _, size, covered_count = measure_entry(include_padding(capsule)[position:])
        position, remaining_count = position + size, remaining_count - covered_count
    for padding_bit in range(count, 8 * _compute_bitmap_size(count) if position == len(capsule) else 0):
        remaining_count |= (capsule[_HEADER_SIZE + (padding_bit >> 3)] >> (padding_bit & 7)) & 1
    return position == len(capsule) and not remaining_count


@helper
def _produces_entry(rule: Ref[Rule], code: Bytes, entry: Bytes) -> bool:
    if (
        not rule
        or rule.size != len(entry)
        or (len(entry) > 0 and rule.covered_count != measure_entry(include_padding(entry))[2])
    ):
        return False
    produced = local_span(U8, ENTRY_CAPACITY)
    apply_rule(rule, code, produced)
    return are_bytes_equal(produced[: rule.size], entry)


@helper
def _choose_rank(rule_list: RuleList, code: Bytes, entry: Bytes) -> int:
    """Return the rank of the rule that produces `entry`, or 0. The rule with the most links wins, since it generalises
    best.
    """
    rule, best_rank, max_link_count = rule_list.first_rule, 0, -1
    for rank in range(_MAX_RANK):
        if not rule:
            break
        if rule.link_count > max_link_count and _produces_entry(rule, code, entry):
            best_rank, max_link_count = rank, rule.link_count
        rule = rule.next_rule
    return best_rank


@helper
def _change_rule(serializer: CubinSerializer, rule_list: RuleList, code: Bytes, entry: Bytes) -> None:
    """Move another rule, or a new one, to the front of `rule_list`. Only the encoder has `entry`."""
    rank = (
        code_varint(serializer, RANKS, _choose_rank(rule_list, code, entry) if is_encoding() else 0)
        if rule_list.first_rule
        else 0
    )
    require(is_below(rank, _MAX_RANK), "capsule: rule rank {} is not below {}", rank, _MAX_RANK)
    previous_rule = rule = rule_list.first_rule
    for _ in range(rank):
        previous_rule, rule = rule, rule.next_rule
        require(bool(rule), "capsule: rule rank {} is past the list", rank)
    if rank:
        previous_rule.next_rule = rule.next_rule
    else:
        serializer.rule_count += 1
        require(serializer.rule_count <= MAX_RULES, "capsule: more than {} rules", MAX_RULES)
        rule = allocate_struct(serializer.arena, Rule)
        if is_encoding():
            learn_rule(rule, entry, code)
        code_rule(serializer, rule)
    rule.next_rule, rule_list.first_rule = rule_list.first_rule, rule


@inlined
def _select_rule(serializer: CubinSerializer, rule_list: RuleList, code: Bytes, entry: Bytes) -> Rule:
    """Return the rule for `entry`. RUNS holds the entry counts between rule changes, excluding each list's first
    entry.
    """
    if not rule_list.first_rule:
        _change_rule(serializer, rule_list, code, entry)
    elif is_encoding():
        serializer.run_length += 1
        if not _produces_entry(rule_list.first_rule, code, entry):
            write_varint(serializer, RUNS, serializer.run_length - 1)
            serializer.run_length = 0
            _change_rule(serializer, rule_list, code, entry)
    else:
        serializer.run_length -= 1
        if unlikely(serializer.run_length < 0):
            serializer.run_length = read_varint(serializer, RUNS)
            _change_rule(serializer, rule_list, code, entry)
    return rule_list.first_rule


@helper
def _code_entries(serializer: CubinSerializer, capsule: Bytes, start: int, end: int) -> None:
    """Code the entries. Their count, and so their offset, is known only at the end, so the decoder buffers them."""
    bitmap, data, offsets = capsule[_HEADER_SIZE:], include_padding(serializer.data), serializer.mercury_offsets
    entries = (
        include_padding(capsule)[_HEADER_SIZE + _compute_bitmap_size(load(U32, capsule, _COUNT_OFFSET)) :]
        if is_encoding()
        else serializer.entries
    )
    count = size = mercury_offset = 0
    follows_label = False
    while start < end:
        require(
            count < 8 * len(bitmap) and size <= len(bitmap),
            "capsule: {} entries overflow {} bytes",
            count + 1,
            len(bitmap),
        )
        code, entry = data[start:], entries[:0]
        if is_encoding() and not (bitmap[count >> 3] >> (count & 7)) & 1:
            entry = entries[size : size + measure_entry(entries[size:])[1]]
        rule = _select_rule(serializer, _find_rule_list(serializer, code, follows_label), code, entry)
        offsets[start // INSTRUCTION_SIZE] = mercury_offset
        start, mercury_offset = start + rule.covered_count * INSTRUCTION_SIZE, mercury_offset + rule.mercury_size
        require(start <= end, "capsule: entry end {} exceeds code end {}", start, end)
        if not is_encoding():
            bitmap[count >> 3] |= (rule.size == 0) << (count & 7)
            if rule.size:
                apply_rule(rule, code, entries[size:])
        count, size, follows_label = count + 1, size + rule.size, not rule.covered_count
    require(
        _compute_bitmap_size(count) + size == len(bitmap),
        "capsule: {} entries do not fill {} bytes",
        count,
        len(bitmap),
    )
    if not is_encoding():
        store(U32, capsule, _COUNT_OFFSET, count)
        copy(entries[:size], bitmap[_compute_bitmap_size(count) :])


@helper
def code_capsule(serializer: CubinSerializer, start: int, end: int) -> int:
    """Code one capsule. Return the position up to which the section is coded."""
    if end - start < _HEADER_SIZE:
        return start
    serializer.last_code_section = code_field(serializer, HEADERS, start, 4, serializer.last_code_section + 1)
    code_field(serializer, HEADERS, start + 4, 4, _DEFAULT_FLAGS)
    code_start, code_end = get_code_range(serializer, serializer.last_code_section)
    code_end, capsule = _trim_trailing_nops(serializer, code_start, code_end), serializer.data[start:end]
    is_regular = is_encoding() and _is_regular(capsule, (code_end - code_start) // INSTRUCTION_SIZE)
    if not code_varint(serializer, HEADERS, is_regular):
        return start + _COUNT_OFFSET
    _code_entries(serializer, capsule, code_start, code_end)
    return end
