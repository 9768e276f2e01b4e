"""The encoder's heuristics for Mercury entries: their sizes, and the operands that they copy. Not part of the
format.
"""

from multidiff.core.codecs.cubin.rules import LAST_INSTRUCTION, add_at_bit, read_linked_bits
from multidiff.core.codecs.cubin.state import MAX_LINKS, Rule
from multidiff.core.language import U16, U32, Bytes, constant, helper
from multidiff.core.language.primitives import copy, load
from multidiff.core.support.arena import include_padding
from multidiff.core.support.words import extract_low_bits

_GROUP, _LABEL, _SHORT, _WIDE, _FILLER = 0x51, 0x31, 0x40, 2, 0xD0
_PREFIX_SIZE, _FIRST_OPERAND, _LAST_WORD = 2, 8, 28
_GUARD, _GUARD_NEGATED, _TRUE, _ZERO_REGISTER = 12, 15, 7, 255
_ENTRY_GUARD, _ENTRY_GUARD_NEGATED, _ENTRY_REGISTER, _ENTRY_PREDICATE = 35, 32, 6, 3
_REGISTERS = constant(
    bytes(bit + instruction_bit for instruction_bit in (0, LAST_INSTRUCTION) for bit in (16, 24, 32, 64))
)
_PREDICATES = (81, 84, 87, 77, 68)
_IMMEDIATE, _DISPLACEMENT = 32, 40
_LOAD_CONSTANT, _LOAD_UNIFORM_CONSTANT = 0xB82, 0x7AC
# An instruction with an immediate operand takes 32 bytes in Mercury, except for `_NARROW_OPCODES`.
_IMMEDIATE_FORMS = (2, 4)
_NARROW_OPCODES = (0x802, 0x806, 0x882, 0x886, 0x918, 0x941, 0x942, 0x944, 0x945, 0x946, 0x94D, 0x95D, 0x983)
_WIDE_OPERATIONS = (0x011, 0x023, 0x025, 0x02B, 0x043, 0x0A5, 0x188, 0x189, 0x1C4)


@helper
def measure_entry(entries: Bytes) -> tuple[int, int, int]:
    """Return the first entry's prefix size, total size and count of covered instructions. `entries` must be padded."""
    prefix = _PREFIX_SIZE if entries[0] & 0x7F == _GROUP and entries[1] else 0
    first_byte = entries[prefix]
    covered_count = load(U16, entries, 0) >> 7 if prefix else int(first_byte != _LABEL)
    if first_byte in (1, _WIDE, _LABEL):
        return prefix, prefix + 16 * (first_byte & 3), covered_count
    return prefix, prefix + (4 if first_byte in (_SHORT | 1, _SHORT | _WIDE) else 2), covered_count


@helper
def _compute_mercury_size(entry: Bytes, prefix: int, code: Bytes) -> int:
    if entry:
        return 0 if entry[prefix] == _FILLER else 32 if entry[prefix] & _WIDE else 16
    opcode = load(U16, code, 0) & 0xFFF
    has_immediate = (opcode >> 9) in _IMMEDIATE_FORMS and opcode not in _NARROW_OPCODES
    return 32 if has_immediate or (opcode & 0x1FF) in _WIDE_OPERATIONS else 16


@helper
def _add_link(rule: Rule, source: int, width: int, destination: int) -> None:
    if rule.link_count < MAX_LINKS:
        link = rule.links[rule.link_count]
        link.source, link.width, link.destination = source, width, destination
        rule.link_count += 1


@helper
def _link_immediate(rule: Rule, entry: Bytes, prefix: int, code: Bytes) -> int:
    """Link the entry's immediate operand. Return the offset at which its registers and predicates must end."""
    opcode = load(U16, code, 0) & 0xFFF
    if opcode in (_LOAD_CONSTANT, _LOAD_UNIFORM_CONSTANT) and len(entry) > prefix + _LAST_WORD:
        _add_link(rule, 38 if opcode == _LOAD_CONSTANT else 37, 16, 8 * (prefix + _LAST_WORD))
        return prefix + _LAST_WORD
    for position in range(len(entry) - 4, prefix + 16, -4):
        for instruction in (0, LAST_INSTRUCTION):
            for bit in (_DISPLACEMENT, _IMMEDIATE):
                width = 64 - bit
                value = read_linked_bits(code, rule.covered_count, instruction + bit, width)
                if value and value == extract_low_bits(load(U32, entry, position), width):
                    _add_link(rule, instruction + bit, width, 8 * position)
                    return position
    return len(entry)


@helper
def _link_register(rule: Rule, register: int, position: int, code: Bytes, used_mask: int) -> int:
    """Link a register. Operands are in order, so prefer one without a bit in `used_mask`. Return its bit, or 0."""
    for excluded_mask in (used_mask, 0):
        for register_index, source in enumerate(_REGISTERS):
            if (
                not (excluded_mask >> register_index) & 1
                and read_linked_bits(code, rule.covered_count, source, 8) == register
            ):
                _add_link(rule, source, 8, 8 * position + _ENTRY_REGISTER)
                return 1 << register_index
    return 0


@helper
def _link_operands(rule: Rule, entry: Bytes, prefix: int, code: Bytes) -> None:
    if read_linked_bits(code, 1, _GUARD, 3) != _TRUE:
        _add_link(rule, _GUARD, 3, 8 * prefix + _ENTRY_GUARD)
        _add_link(rule, _GUARD_NEGATED, 1, 8 * prefix + _ENTRY_GUARD_NEGATED)
    position, end, used_mask = prefix + _FIRST_OPERAND, _link_immediate(rule, entry, prefix, code), 0
    while position < end - 1:
        word = load(U16, entry, position)
        register = word >> _ENTRY_REGISTER
        if word & 0x7FE == 0:
            for source in _PREDICATES:
                if 0 < word >> 11 == read_linked_bits(code, 1, source, 3) != _TRUE and (word & 1 or used_mask):
                    _add_link(rule, source, 3, 8 * (position + 1) + _ENTRY_PREDICATE)
                    register, position = 0, position + 1
                    break
        register_bit = _link_register(rule, register, position, code, used_mask) if 0 < register < _ZERO_REGISTER else 0
        used_mask, position = used_mask | register_bit, position + (2 if register_bit else 1)


@helper
def learn_rule(rule: Rule, entry: Bytes, code: Bytes) -> None:
    """Fill `rule` so that it produces `entry`, which is followed by padding and is empty if the instruction has
    none.
    """
    prefix, _, covered_count = measure_entry(include_padding(entry)) if entry else (0, 0, 1)
    rule.size, rule.covered_count, rule.mercury_size = (
        len(entry),
        covered_count,
        _compute_mercury_size(entry, prefix, code),
    )
    copy(entry, rule.template)
    if len(entry) > prefix + _FIRST_OPERAND and covered_count:
        _link_operands(rule, entry, prefix, code)
    for link_index in range(rule.link_count - 1, -1, -1):
        link = rule.links[link_index]
        add_at_bit(rule.template, link.destination, -read_linked_bits(code, covered_count, link.source, link.width))
