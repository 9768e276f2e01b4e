"""A reference decoder that follows docs/format/instructions.md, for model kinds 0 and 2."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tests.core.codecs.plain.conventions import Stream, compute_hash, read_little_endian, s32, unzig

PLAIN, OFFSET, ADDRESS, BRANCH, WORD_BRANCH, SCHEDULE, PAGE = range(1, 8)
RELOCATABLE = (OFFSET, ADDRESS, PAGE)


def hash_pair(first, second):
    return first * 0x3D4D51CB3D4D51 + second


class ReferenceShape(NamedTuple):
    banks: bytes
    kinds: bytes
    operation: int
    parts: list
    template: bytes


class ReferenceRecord(NamedTuple):
    shape: int = 0
    registers: tuple = (0,) * 6
    values: tuple = (0, 0)


ZERO_RECORD = ReferenceRecord()


class ReferenceCodeState(NamedTuple):
    """The state that a block's children inherit."""

    shapes: list
    records: list
    settings: tuple
    model: list


@dataclass
class ReferenceShapeState:
    last: ReferenceRecord = ZERO_RECORD
    strides: tuple = (0, 0)
    modes: int = 0


def read_shapes(templates, layouts):
    while not layouts.is_consumed:
        row = layouts.take(40)
        parts = [
            (row[offset] >> 5, (row[offset] & 31) + 1, row[offset + 1] & 127)
            for offset in range(12, 12 + 2 * row[11], 2)
        ]
        yield ReferenceShape(row[:6], row[6:8], read_little_endian(row[8:10]), parts, templates.take(row[10]))
    assert templates.is_consumed


class RansDecoder:
    def __init__(self, words, model, bits):
        self.words, self.model, self.bits = words, model, bits
        self.x = read_little_endian(words.take(8)) & ((1 << 63) - 1)

    def advance_state(self, start, size):
        self.x = size * (self.x >> 16) + (self.x & 0xFFFF) - start
        if self.x < 1 << 31:
            self.x = (self.x << 32) | read_little_endian(self.words.take(4))

    def read_symbol(self, context_id, contexts):
        rows = [
            compute_hash(context_id * 0x2545F4914F6CDD1D + 4 * context + k, self.bits)
            for k, context in enumerate(contexts)
        ]
        totals = [self.model.get(row, (0,) * 16) for row in rows]
        ends = [i + 1 + a + b + c for i, (a, b, c) in enumerate(zip(*totals, strict=True))]
        scaled_slot = ((self.x & 0xFFFF) * ends[15]) >> 16
        symbol = sum(end <= scaled_slot for end in ends)
        start, end = (-(-bound * 65536 // ends[15]) for bound in (ends[symbol - 1] if symbol else 0, ends[symbol]))
        self.advance_state(start, end - start)
        for row, (increment, decay) in zip(rows, ((16, 6), (62, 5), (89, 6)), strict=True):
            previous_row = self.model.get(row, (0,) * 16)
            self.model[row] = [
                total + increment * (i >= symbol) - (total >> decay) for i, total in enumerate(previous_row)
            ]
        return symbol

    def read_integer(self, context_id, contexts, modelled_digits):
        prefix, value = self.read_symbol(context_id, contexts), 0
        if prefix < 7:
            return prefix
        for digit_index in range(prefix - 7, -1, -1):
            if prefix - 7 - digit_index < modelled_digits:
                digit = self.read_symbol(context_id + (value << 16) + (digit_index << 12) + (prefix << 8), contexts)
            else:
                digit = (self.x >> 12) & 15
                self.advance_state(digit << 12, 4096)
            value = (value << 4) | digit
        return value


def find_rank(items, register):
    return items.index(register) if register in items else 16


def move_to_front(items, item):
    del items[items.index(item) if item in items else -1]
    items.insert(0, item)


class ScriptDecoder:
    def __init__(self, passes, shapes, records, coverage):
        """`passes` holds one rANS decoder for a single-pass script, or three."""
        self.is_single_pass, self.coverage, self.previous_record = len(passes) == 1, coverage, ZERO_RECORD
        self.structure_pass, self.register_pass, self.value_pass = passes * 3 if self.is_single_pass else passes
        self.shapes, self.records, self.inherited_count = shapes, records, len(records)
        self.cursor = self.events = self.event = self.region = self.last_step = self.jump_count = 0
        self.modes = self.previous_modes = self.previous_operation = 0
        self.register_delta = self.last_group = 0
        self.recent_cursors, self.groups, self.shape_states = [(0, 0)] * 8, [0, 0], defaultdict(ReferenceShapeState)
        self.register_deltas = [Counter(), Counter()]
        self.delta_table = {}
        self.range_deltas = Counter()
        self.value_deltas = Counter()
        self.unread, self.read = defaultdict(lambda: [0] * 16), defaultdict(lambda: [0] * 16)
        self.recent_values = defaultdict(lambda: [0] * 8)

    def select_context(self, single_pass_context, three_pass_context=0):
        return single_pass_context if self.is_single_pass else three_pass_context

    @property
    def previous_instruction(self):
        return self.select_context(self.previous_record.shape, self.previous_operation)

    def run(self, count):
        while len(self.records) < self.inherited_count + count:
            source = self.records[self.cursor] if 0 <= self.cursor < len(self.records) else ZERO_RECORD
            self.region = int(self.cursor >= self.inherited_count)
            predicted, shape = self.predict(source), self.shapes[source.shape]
            change_flags = self.select_context(
                (predicted.registers != source.registers) + 2 * (predicted.values != source.values)
            )
            recent_context, roles = (
                ((self.events & 255) << 1) | self.region,
                read_little_endian(shape.banks + shape.kinds),
            )
            roles_context = ((roles * 31) << 11) + self.select_context(
                (recent_context << 2) | change_flags, self.events & 15
            )
            self.event = self.structure_pass.read_symbol(
                0, (recent_context, roles_context, (source.shape << 6) | ((self.events & 15) << 2) | change_flags)
            )
            previous_events, self.events = self.events, ((self.events << 4) | self.event) & 0xFFF
            self.coverage.add(("event", self.event))
            if self.event == 8:
                self.copy_run(5 + self.structure_pass.read_integer(1, (0, previous_events & 255, source.shape), 2))
            elif self.event <= 10:
                self.read_record(None if self.event == 10 else source, predicted)
            else:
                self.move_cursor()

    def copy_run(self, count):
        for remaining in range(count, 0, -1):
            self.records.append(self.predict(self.records[self.cursor]))
            self.cursor += 1
            if remaining <= 3:
                self.update_all_register_lists(self.records[-1])
                self.update_shape_state(self.records[-1])

    def move_cursor(self):
        count, step_contexts = len(self.records), (0, self.events & 0xFFF, self.last_step)
        jump_contexts, evicted = (0, count.bit_length(), self.previous_operation), 7
        if self.event <= 12:
            self.last_step = 1 if self.event == 11 else unzig(self.structure_pass.read_integer(2, step_contexts, 2))
            self.cursor += self.last_step
            return
        if self.event == 13:
            rank = self.structure_pass.read_symbol(3, step_contexts)
            evicted, is_advanced = divmod(rank, 2)
            recent_cursor, jump_index = self.recent_cursors[evicted]
            contexts = (self.region, rank, (self.select_context(count - jump_index) << 1) | is_advanced)
            target = (
                recent_cursor
                + is_advanced * (count - jump_index)
                + unzig(self.structure_pass.read_integer(4, contexts, 2))
            )
        elif self.event == 14:
            target = self.structure_pass.read_integer(5, jump_contexts, 1)
        else:
            target = count - 1 - self.structure_pass.read_integer(6, jump_contexts, 1)
            self.jump_count += 1
            self.register_deltas[1].clear()
        del self.recent_cursors[evicted]
        self.recent_cursors.insert(0, (self.cursor, count))
        self.cursor = target

    def compute_key(self, value):
        return s32(value + self.region * self.jump_count * 0x1F3D5B79)

    def predict_value(self, kind, value):
        stored_key, delta = self.delta_table.get(compute_hash(self.compute_key(value) + 1, 13), (0, 0))
        if kind in RELOCATABLE and stored_key == self.compute_key(value):
            return s32(value + delta)
        return (
            s32(value + self.range_deltas[compute_hash(value >> 9, 13)])
            if kind == ADDRESS and not self.region
            else value
        )

    def predict_register(self, bank, register):
        return (register + self.register_deltas[self.region][bank, register]) & 255

    def predict(self, source):
        shape = self.shapes[source.shape]
        registers = tuple(map(self.predict_register, shape.banks, source.registers))
        return ReferenceRecord(
            source.shape, registers, (self.predict_value(shape.kinds[0], source.values[0]), source.values[1])
        )

    def update_register_lists(self, field, bank, register):
        old_list, new_list = (self.unread[bank], self.read[bank])[:: 1 if field < 4 else -1]
        if register in old_list:
            old_list.remove(register)
            old_list.append(-1)
        move_to_front(new_list, register)

    def update_all_register_lists(self, record):
        for field, bank in enumerate(self.shapes[record.shape].banks):
            if bank:
                self.update_register_lists(field, bank, record.registers[field])

    def update_shape_state(self, record):
        shape_state = self.shape_states[record.shape]
        shape_state.strides = tuple(
            s32(new - old) for new, old in zip(record.values, shape_state.last.values, strict=True)
        )
        shape_state.last, shape_state.modes, self.previous_modes, self.modes = record, self.modes, self.modes, 0
        self.previous_record, self.previous_operation = record, self.shapes[record.shape].operation

    def read_record(self, source, predicted):
        field_flags = 7 if self.event > 7 else self.event
        shape_id = self.read_shape(source.shape if source else -1) if self.event > 7 else source.shape
        registers, values = [0] * 6, [0, 0]
        if field_flags & 1:
            for field, bank in enumerate(self.shapes[shape_id].banks):
                registers[field] = self.read_register(shape_id, field, source, registers) if bank else 0
        else:
            registers = predicted.registers
            self.update_all_register_lists(predicted)
        for slot, kind in enumerate(self.shapes[shape_id].kinds):
            if kind and field_flags & (2 << slot):
                source_field = source.values[slot] if source and self.shapes[source.shape].kinds[slot] == kind else None
                is_schedule = kind == SCHEDULE
                values[slot] = (
                    self.read_schedule(shape_id, source_field, registers)
                    if is_schedule
                    else self.read_value(shape_id, slot, source_field, registers)
                )
            elif kind:
                values[slot] = predicted.values[slot]
        self.records.append(ReferenceRecord(shape_id, tuple(registers), tuple(values)))
        self.update_shape_state(self.records[-1])
        self.cursor += self.event != 10

    def read_shape(self, source_field):
        contexts = (
            self.previous_operation,
            source_field,
            source_field if source_field >= 0 else ~self.previous_instruction,
        )
        prefix, decoded = self.structure_pass.read_symbol(8, contexts), 0
        count, base = (1, 16 * prefix) if prefix < 8 else (2, 128 + 256 * (prefix - 8)) if prefix < 15 else (4, 0)
        self.coverage.add(("digits of a shape", count))
        for digit in range(count - 1, -1, -1):
            decoded = (decoded << 4) | self.structure_pass.read_symbol(
                8 + ((prefix + 1) << 8) + (digit << 14) + (decoded << 16), contexts
            )
        return base + decoded

    def read_register(self, shape_id, field, source, decoded_registers):
        shape, last = self.shapes[shape_id], self.shape_states[shape_id].last.registers[field]
        bank = shape.banks[field]
        unread, read = self.unread[bank], self.read[bank]
        is_aligned = bool(source) and self.shapes[source.shape].banks[field] == bank
        source_field = source.registers[field] if is_aligned else (last - 1) & 255
        predicted = self.predict_register(bank, source_field) if is_aligned else -1
        rank_context = (
            min(find_rank(unread, predicted), 4) + 5 * min(find_rank(read, predicted), 4) if is_aligned else 25
        )
        rank_context += 32 * (predicted == source_field)
        event_context = hash_pair(
            shape.operation, rank_context + self.select_context(64 * self.event) + 1024 * (self.modes == 0)
        )
        mode = self.register_pass.read_symbol(
            16 + field + 128 * is_aligned,
            (hash_pair(rank_context, self.select_context(self.modes)), shape.operation, event_context),
        )
        self.coverage.add(("register", field >= 4, mode))
        if mode < 13:
            if field < 4:
                items = [*unread[:4], last, last + 1, *read[:3], last + 2]
            else:
                items = [*read[:3], unread[0] + 1, last, last + 1, last + 2, read[3], last + 4, unread[0] - 1]
            register = [predicted, *items, source_field, source_field + self.register_delta][mode]
        elif mode < 15:
            items = unread if mode == 13 else read
            rank_history = self.select_context(hash_pair(self.modes >> 32, self.previous_modes >> 32))
            contexts = (rank_history, hash_pair(find_rank(items, source_field), self.register_delta == 0), shape_id)
            rank = self.register_pass.read_symbol(24 + field + 8 * (mode & 1), contexts)
            register = items[rank]
            self.modes |= rank << (32 + 4 * field)
        else:
            contexts = (
                field,
                hash_pair(last, self.select_context(field)),
                hash_pair(source_field, self.select_context(read_little_endian(bytes(decoded_registers), signed=True))),
            )
            high = self.register_pass.read_symbol(40 + bank, contexts)
            low = self.register_pass.read_symbol(40 + bank + ((high + 1) << 8), contexts)
            register = (high << 3) | (low & 7) | ((low & 8) << 4)
        register &= 255
        if is_aligned and mode:
            self.register_deltas[self.region][bank, source_field] = self.register_delta = register - source_field
        self.modes |= mode << (4 * field)
        self.update_register_lists(field, bank, register)
        return register

    def read_value(self, shape_id, slot, source_field, registers):
        is_aligned, source_field = source_field is not None, source_field or 0
        kind, shape_state, offset = self.shapes[shape_id].kinds[slot], self.shape_states[shape_id], 24 + 4 * slot
        last, predicted = shape_state.last.values[slot], self.predict_value(kind, source_field)
        similarity = (predicted == source_field) + 2 * (source_field == last) + 4 * (self.event > 7)
        recent_context = hash_pair(
            (shape_state.modes >> offset) & 15, ((self.previous_modes >> offset) & 15) + 16 * self.event
        )
        mode = self.value_pass.read_symbol(
            48 + slot + 2 * is_aligned,
            (hash_pair(kind, similarity), hash_pair(kind, recent_context), hash_pair(shape_id, self.event)),
        )
        self.coverage.add(("value", mode))
        recent = self.recent_values[kind]
        value = [
            predicted,
            source_field,
            source_field + self.value_deltas[kind],
            last,
            last + shape_state.strides[slot],
            *recent,
            source_field,
            last,
            0,
        ][mode]
        if mode >= 13:
            value += unzig(
                self.value_pass.read_integer(
                    56 + mode, (hash_pair(shape_id, self.select_context(registers[0])), kind, shape_id), 4
                )
            )
        value = s32(value)
        self.modes |= mode << offset
        if mode:
            move_to_front(recent, value)
        if mode and is_aligned:
            self.value_deltas[kind] = (value - source_field) or self.value_deltas[kind]
            if kind in RELOCATABLE:
                self.delta_table[compute_hash(self.compute_key(source_field) + 1, 13)] = (
                    self.compute_key(source_field),
                    s32(value - source_field),
                )
            if kind == ADDRESS and not self.region:
                self.range_deltas[compute_hash(source_field >> 9, 13)] = s32(value - source_field)
        return value

    def read_schedule(self, shape_id, source_field, registers):
        written = self.previous_record.registers
        has_dependency = written[4] in registers[:3] or written[5] == registers[3]
        source_field = -1 if source_field is None else source_field
        operations = hash_pair(self.previous_operation, self.shapes[shape_id].operation)
        contexts = (
            self.previous_operation,
            hash_pair(operations, self.select_context(self.modes & 0xFFFF, has_dependency)),
            hash_pair(self.previous_instruction, source_field),
        )
        stall = self.value_pass.read_symbol(80, contexts)
        flags = self.value_pass.read_symbol(81 + (min(stall, 3) << 8), contexts)
        value = stall | ((flags & 1) << 4) | ((self.value_pass.read_symbol(82, contexts) if flags & 2 else 0) << 5)
        for group in (group for group in (0, 1) if flags & (4 << group)):
            offset, group_context = 9 + 6 * group, hash_pair(self.groups[1 - group], self.last_group)
            contexts = (
                group_context,
                hash_pair((source_field >> offset) & 63, self.event > 7),
                self.previous_instruction,
            )
            high = self.value_pass.read_symbol(83 + group, contexts)
            low = self.value_pass.read_symbol(83 + group + ((high + 1) << 8), contexts)
            self.groups[group], self.last_group = ((high & 7) << 3) | (low & 7), group
            value |= self.groups[group] << offset
        return value


def decode(streams, parent, coverage):
    """Return the block's state after decoding `streams`. `coverage` collects the cases of the format that occurred."""
    templates, layouts, script = map(Stream, streams[:3])
    settings, parent = tuple(streams[3]) or (0, 14), parent or ReferenceCodeState([], [], (), [])
    coverage.add(("model kind", settings[0]))
    pass_count = {0: 1, 2: 3}[settings[0]]
    model = [dict(parent.model[index]) if parent.settings == settings else {} for index in range(pass_count)]
    code = ReferenceCodeState([*parent.shapes, *read_shapes(templates, layouts)], list(parent.records), settings, model)
    count = script.varint()
    pass_streams = [Stream(script.take(script.varint())) for _ in range(pass_count - 1)] + [script]
    passes = [RansDecoder(words, table, settings[1]) for words, table in zip(pass_streams, model, strict=True)]
    ScriptDecoder(passes, code.shapes, code.records, coverage).run(count)
    assert all(symbols.words.is_consumed and symbols.x == 1 << 31 for symbols in passes)
    return code


def assemble(shapes, records, segments, block, coverage):
    """Write the current block's `records` to `segments` of `block`."""
    remaining = iter(records)
    for segment in segments:
        segment_records, starts = [], [0]
        while starts[-1] < segment.size:
            segment_records.append(next(remaining))
            starts.append(starts[-1] + len(shapes[segment_records[-1].shape].template))
        assert starts[-1] == segment.size
        for index, record in enumerate(segment_records):
            shape, end = shapes[record.shape], starts[index + 1]
            fields, word = [*record.registers, *record.values], read_little_endian(shape.template)
            for field, kind in enumerate(shape.kinds, 6):
                coverage.add(("kind", kind))
                if kind == ADDRESS:
                    fields[field] -= segment.address + end
                elif kind == PAGE:
                    fields[field] -= (segment.address + end - 1) >> 12
                elif kind in (BRANCH, WORD_BRANCH):
                    fields[field] = (starts[index + 1 + fields[field]] - end) >> (2 if kind == WORD_BRANCH else 0)
            for field, width, position in shape.parts:
                word ^= (fields[field] & ((1 << width) - 1)) << position
                fields[field] >>= width
            block[segment.start + starts[index] : segment.start + end] = word.to_bytes(20, "little")[
                : len(shape.template)
            ]
    assert next(remaining, None) is None
