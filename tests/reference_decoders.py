"""Slow reference decoders for the LZ and mixed codings. They follow docs/format/streams.md, and so verify it."""

import collections

from multidiff.core.codecs.mixing.mixer import _SQUASH_TABLE, _STRETCH_TABLE, MAX_LOGIT

GOLDEN_RATIO, WORD_MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1


def hash_bits(number, bits):
    return ((number * GOLDEN_RATIO) & WORD_MASK) >> (64 - bits)


def mix(state, value):
    product = ((state + value + 1) * GOLDEN_RATIO) & WORD_MASK
    return product ^ (product >> 29)


def clamp(number, minimum, maximum):
    return min(max(number, minimum), maximum)


class LzDecoder:
    def __init__(self, stored):
        self.input = iter(stored[4:])
        self.range, self.value = (1 << 32) - 1, int.from_bytes(stored[:4].ljust(4, b"\0"), "big")
        self.rows, self.packets = collections.defaultdict(lambda: [0] * 16), []

    def narrow_range(self, start, size):
        self.value, self.range = self.value - start, size
        while self.range < 1 << 24:
            self.value, self.range = (self.value << 8) | next(self.input, 0), self.range << 8

    def read_symbol(self, prior, *rows):
        ends = [prior * (i + 1) + sum(self.rows[context][i] for context, _, _ in rows) for i in range(16)] + [0]
        unit = self.range // ends[15]
        symbol = next(i for i in range(16) if ends[i] > self.value // unit)
        self.narrow_range(ends[symbol - 1] * unit, (ends[symbol] - ends[symbol - 1]) * unit)
        for context, increment, limit in rows:
            row = self.rows[context]
            row[:] = [(total >> (row[15] > limit)) + increment * (i >= symbol) for i, total in enumerate(row)]
        return symbol

    def read_default_symbol(self, *context):
        return self.read_symbol(1, (context, 4, 600))

    def read_bits(self, count):
        if not count:
            return 0
        unit = self.range >> min(count, 12)
        part, rest = self.value // unit, max(count - 12, 0)
        self.narrow_range(part * unit, unit)
        return (part << rest) | self.read_bits(rest)

    def read_length(self, kind):
        prefix = self.read_default_symbol("length", kind)
        if prefix < 8:
            return prefix + 1
        count = prefix - 8 + (self.read_default_symbol("length", kind, 0) if prefix == 15 else 0)
        return ((16 + self.read_default_symbol("length", kind, prefix)) << count) + self.read_bits(count) - 7

    def read_distance(self, distance_class):
        prefix = self.read_default_symbol("number", distance_class)
        detail = self.read_default_symbol("number", distance_class, prefix)
        count = 2 * prefix + (detail >> 3) + 1
        low = min(count, 4)
        return (
            ((8 + (detail & 7)) << count)
            + (self.read_bits(count - low) << low)
            + self.read_default_symbol("end", distance_class, low)
            - 16
        )

    def read_literal(self, bits, contexts):
        def read_nibble(offset):
            rows = [(hash_bits(4 * context + k + 1, bits) + offset) % (1 << bits) for k, context in enumerate(contexts)]
            return self.read_symbol(8, *zip(rows, (8, 16, 56, 96), (1000, 1500, 2500, 2500), strict=True))

        high = read_nibble(0)
        return (high << 4) | read_nibble(high + 1)

    def decode(self, parent, size):
        data, history, reps = bytearray(parent), 0, [max(len(parent), 1), 1, 2, 4, 8, 16, 24, 32]
        while (position := len(data) - len(parent)) < size:
            previous_bytes = int.from_bytes(data[len(data) - min(position, 2) :], "big")
            follows_match = history & 3 != 0
            match_byte = data[-reps[0]] if reps[0] <= len(data) else 0
            by_bytes = (
                (("previous", follows_match, previous_bytes & 255), 24, 1200),
                (("expected", follows_match, match_byte), 16, 3000),
            )
            kind = self.read_symbol(2, (("history", history), 32, 1500), *by_bytes)
            history = ((history << 2) | min(kind, 3)) & 255
            if not kind:
                contexts = position & 1, previous_bytes & 255, previous_bytes, 2 * match_byte + follows_match
                data.append(self.read_literal(clamp(size.bit_length() + 1, 10, 16), contexts))
                continue
            length = self.read_length(kind)
            if kind == 1:
                distance = self.read_distance((length > 2) + (length > 3) + (length > 7)) + 1
            elif kind == 2:
                distance = reps[0] + (((number := self.read_distance(4)) >> 1) ^ -(number & 1))
            else:
                distance = reps[kind - 3]
            del reps[kind - 3 if kind >= 3 else -1]
            reps.insert(0, distance)
            self.packets.append((kind, length, distance))
            for _ in range(length):
                data.append(data[-distance])
        return bytes(data[len(parent) :])


class ReferencePredictor:
    def __init__(self, bits):
        self.bits, self.slots, self.by_history = bits, {}, {}
        self.weights = collections.defaultdict(lambda: [8192] * 16)

    def code_bit(self, contexts, node, selectors, read_bit):
        hashes = [
            (((context + k * GOLDEN_RATIO) * 0x2545F4914F6CDD1D) & WORD_MASK) >> 32
            for k, context in enumerate(contexts)
        ]
        slot_indexes, slots = [(value >> 8) % (1 << self.bits) ^ node for value in hashes], []
        for slot_index, value in zip(slot_indexes, hashes, strict=True):
            slot = self.slots.get(slot_index)
            slots.append(slot if slot and slot[1] == value & 255 else (32768, value & 255, 1))
        keys = [(k, history) for k, (_, _, history) in enumerate(slots)]
        for k, history in keys:
            initial = 65536 * (4 * history.bit_count() - 3) // (4 * history.bit_length() - 2)
            self.by_history.setdefault((k, history), initial)
        probabilities = [slot[0] for slot in slots] + [self.by_history[key] for key in keys]
        inputs = [int(_STRETCH_TABLE[probability >> 4]) for probability in probabilities]
        rows = [self.weights[previous_bytes] for previous_bytes in enumerate(selectors)]
        logit = sum((input_logit * ((a + b) >> 3)) >> 6 for input_logit, a, b in zip(inputs, *rows, strict=True)) >> 8
        probability = int(_SQUASH_TABLE[clamp(logit, -MAX_LOGIT, MAX_LOGIT) + MAX_LOGIT])
        bit = read_bit(probability)
        error = (((bit << 16) - probability) * 24) >> 4
        for row in rows:
            row[:] = [
                weight + ((input_logit * error + 32768) >> 16) for weight, input_logit in zip(row, inputs, strict=True)
            ]
        for key, slot_index, (old, check, history) in zip(keys, slot_indexes, slots, strict=True):
            self.by_history[key] += (65535 * bit - self.by_history[key]) >> 6
            shift, next_history = (1, 2, 2, 3, 3, 3, 3, 4)[history.bit_length() - 1], (history << 1) | bit
            self.slots[slot_index] = (
                old + ((65535 * bit - old) >> shift),
                check,
                next_history if next_history < 256 else next_history % 128 + 128,
            )
        return bit, probability


class ReferenceMatchModel:
    def __init__(self, order):
        self.order, self.table, self.source, self.match_length, self.miss_history = order, {}, 0, 0, 0

    def compute_score(self):
        return min(self.match_length, 32) + (12 - 4 * self.miss_history.bit_count() if self.miss_history else 0)


class MixedDecoder:
    def __init__(self, stored):
        self.input = iter(stored[4:])
        self.low, self.high, self.code_value = 0, (1 << 32) - 1, int.from_bytes(stored[:4].ljust(4, b"\0"), "big")
        self.match_models = [ReferenceMatchModel(order) for order in (32, 12, 5, 2)]
        self.fast_path_probabilities = [1 << 19] * 32
        self.miss_flags = 0

    def read_bit(self, probability):
        middle = self.low + (((self.high - self.low) * probability) >> 16)
        bit = int(self.code_value <= middle)
        self.low, self.high = (self.low, middle) if bit else (middle + 1, self.high)
        while self.low >> 24 == self.high >> 24:
            state = self.low << 8, (self.high << 8) | 255, (self.code_value << 8) | next(self.input, 0)
            self.low, self.high, self.code_value = (register % (1 << 32) for register in state)
        return bit

    def get_bit_reader(self, get_parent_bit):
        return self.read_bit if self.parent_byte is None else lambda _: int(get_parent_bit(self.parent_byte))

    def load_last_bytes(self, count, offset=0):
        return int.from_bytes(self.data[len(self.data) - offset - count : len(self.data) - offset], "little")

    def hash_last_bytes(self, count):
        context_hash = self.load_last_bytes(min(count, 8))
        for offset in range(8, count, 8):
            context_hash = mix(context_hash, 0) + self.load_last_bytes(min(count - offset, 8), offset)
        return context_hash

    def look_up(self, *match_models):
        for match_model in match_models:
            slot = hash_bits(self.hash_last_bytes(match_model.order), self.table_bits)
            candidate, match_model.table[slot] = match_model.table.get(slot, 0), len(self.data)
            if candidate not in (0, match_model.source) and (
                match_model.order <= 5 or match_model.match_length < match_model.order
            ):
                match_length = next((r for r in range(32) if self.data[candidate - 1 - r] != self.data[-1 - r]), 32)
                if match_length >= match_model.order:
                    match_model.source, match_model.match_length, match_model.miss_history = candidate, match_length, 0

    def index_byte(self):
        best_model = self.match_models[0]
        if best_model.match_length < 24:
            self.look_up(*self.match_models[1:3])
            best_model = max(self.match_models, key=ReferenceMatchModel.compute_score)
        return self.parent_byte, 7 if self.data[best_model.source] != self.parent_byte else max(
            self.uncertainties[best_model.source] - 1, 0
        )

    def read_literal_byte(self, predicted):
        decoded, predictions = 1, [self.data[match_model.source] for match_model in self.match_models]
        for bit_index in range(7, -1, -1):
            votes = 0
            for byte, is_counted in [*((value, value != predicted) for value in predictions), (predicted, True)]:
                votes = 3 * votes + (
                    1 + ((byte >> bit_index) & 1) if is_counted and (byte | 256) >> (bit_index + 1) == decoded else 0
                )
            salt = (decoded >> (3 - bit_index)) << 50 if bit_index < 4 else 0
            node = decoded if bit_index >= 4 else decoded % (8 >> bit_index) + (8 >> bit_index)
            contexts = [
                0,
                *map(self.load_last_bytes, (1, 2, 3, 4)),
                predicted,
                (predicted << 8) | self.load_last_bytes(1),
            ]
            contexts = [value + salt for value in contexts] + [votes + (bit_index << 8)]
            read_bit = self.get_bit_reader(lambda byte, bit_index=bit_index: (byte >> bit_index) & 1)
            decoded = (decoded << 1) | self.literal_predictor.code_bit(
                contexts, node, (votes, 3 * bit_index + votes % 3), read_bit
            )[0]
        return decoded & 255

    def read_mixed_miss(self):
        self.look_up(*self.match_models[1:])
        best = max(self.match_models, key=ReferenceMatchModel.compute_score)
        load_last = self.load_last_bytes
        miss_flags = self.miss_flags
        predicted, uncertainty = self.data[best.source], self.uncertainties[best.source]
        match_length = best.match_length if best.match_length < 4 else min((best.match_length**2).bit_length() - 1, 15)
        predictions = agreement_mask = match_lengths = 0
        for match_model in self.match_models:
            predictions = (predictions << 8) | self.data[match_model.source]
            agreement_mask = (agreement_mask << 1) | (self.data[match_model.source] == predicted)
            match_lengths = (match_lengths << 2) | min(match_model.match_length.bit_length() >> 1, 3)
        contexts = [
            uncertainty << 8 | match_length << 4 | agreement_mask,
            match_lengths << 8 | agreement_mask << 4 | miss_flags & 15,
            load_last(1) << 32 | predictions,
        ]
        contexts += [
            load_last(2) << 8 | predicted,
            load_last(4) << 8 | predicted,
            mix(self.hash_last_bytes(8), predicted),
            mix(self.hash_last_bytes(16), predicted),
        ]
        selectors = (
            match_length << 4 | agreement_mask,
            uncertainty << 5 | self.match_models.index(best) << 3 | miss_flags & 7,
        )
        miss, probability = self.miss_predictor.code_bit(
            [*contexts, (miss_flags & 0xFFF) << 8 | predicted], 0, selectors, self.get_bit_reader(predicted.__ne__)
        )
        return predicted, miss, max(uncertainty - 1, sum(probability > limit for limit in (128, 512, 2048)))

    def read_byte(self):
        first_model, second_model = self.match_models[:2]
        predicted, uncertainty = self.data[first_model.source], self.uncertainties[first_model.source]
        if first_model.match_length >= 24 and not uncertainty and self.data[second_model.source] == predicted:
            length_bits = first_model.match_length.bit_length()
            miss = self.get_bit_reader(predicted.__ne__)(max(self.fast_path_probabilities[length_bits] >> 12, 1))
            self.fast_path_probabilities[length_bits] += (
                miss * ((1 << 28) - 1) - self.fast_path_probabilities[length_bits]
            ) >> 10
        else:
            predicted, miss, uncertainty = self.read_mixed_miss()
        self.miss_flags = (self.miss_flags << 1 | miss) & 0xFFF
        return (self.read_literal_byte(predicted), 7) if miss else (predicted, uncertainty)

    def decode(self, parent, size):
        bits, self.data, self.uncertainties = (32 + len(parent) + size).bit_length(), bytearray(32), [0] * 32
        self.table_bits = clamp(bits - 1, 10, 18)
        self.miss_predictor = ReferencePredictor(clamp(bits + 1, 14, 20))
        self.literal_predictor = ReferencePredictor(clamp(bits + 1, 14, 20))
        for position, self.parent_byte in enumerate([*parent, *[None] * size]):
            if parent and position == len(parent):
                self.match_models[0].source = 32
                self.match_models[0].match_length = 32
                self.match_models[0].miss_history = 0
            if not hash_bits(self.load_last_bytes(8), 2):
                self.look_up(self.match_models[0])
            byte, uncertainty = self.index_byte() if position < len(parent) - 131_072 else self.read_byte()
            for match_model in self.match_models:
                is_wrong = self.data[match_model.source] != byte
                match_model.match_length = 0 if is_wrong else min(match_model.match_length + 1, 65536)
                match_model.source = match_model.source + 1
                match_model.miss_history = (match_model.miss_history << 1 | is_wrong) & 0xFFFF
            self.data.append(byte)
            self.uncertainties.append(uncertainty)
        return bytes(self.data[32 + len(parent) :])
