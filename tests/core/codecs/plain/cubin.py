"""A reference decoder that follows docs/format/cubin.md."""

import struct
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.core.codecs.plain.conventions import Stream, compute_hash, read_little_endian, unzig

UNPARSED, HEADERS, RUNS, RANKS, RULES, ATTRIBUTES, INSTRUCTION_OFFSETS, COLUMNS, MERCURY_DELTAS = range(9)
CAPSULE, INFO, MERCURY_INFO = 0x70000016, 0x70000000, 0x70000083
ROW_SIZES = dict.fromkeys(bytes.fromhex("1C 1D 25 27 28 2D 31 46 47 57 59"), 4) | {0x44: 8, 0x55: 8, 0x39: 16}


class Section(NamedTuple):
    type: int = 0
    start: int = 0
    end: int = 0
    info: int = 0


class Rule(NamedTuple):
    width: int
    covered: int = 1
    template: bytes = b""
    links: tuple = ()


class CubinDecoder:
    def __init__(self, streams, block, segments, coverage):
        self.streams, self.block, self.segments, self.coverage = list(map(Stream, streams)), block, segments, coverage
        self.rule_lists, self.mercury_offsets, self.symbols = defaultdict(list), Counter(), Counter()
        self.has_capsules = any(segment.kind == 2 for segment in segments)
        self.run = self.read_varint(RUNS)

    def read_varint(self, stream):
        return self.streams[stream].varint()

    def write_bytes(self, data):
        self.block[self.position : self.position + len(data)] = data
        self.position += len(data)
        return data

    def copy_raw(self, stream, count):
        return self.write_bytes(self.streams[stream].take(count))

    def decode_field(self, stream, width, predicted):
        value = (predicted + unzig(self.read_varint(stream))) % (1 << (8 * width))
        return read_little_endian(self.write_bytes(value.to_bytes(width, "little")))

    def decode_block(self):
        for image in sorted({segment.image for segment in self.segments if segment.codec == 6}):
            self.decode_image([segment for segment in self.segments if segment.image == image])
        assert self.run == 0 and all(stream.is_consumed for stream in self.streams)

    def decode_image(self, segments):
        self.sections, self.linked_sections, self.section = list(self.read_sections(segments)), Counter(), 0
        self.instructions = max(
            (code_segment for code_segment in segments if code_segment.codec == 1),
            key=lambda code_segment: code_segment.size,
            default=None,
        )
        for kind, expected_type, decode_section in (
            (2, CAPSULE, self.decode_capsule),
            (37, INFO, self.decode_attributes),
            (38, MERCURY_INFO, self.decode_mercury_attributes),
        ):
            section_index = 0
            for segment in (candidate for candidate in segments if candidate.codec == 6 and candidate.kind == kind):
                self.position = segment.start
                while section_index < len(self.sections):
                    section = self.sections[section_index]
                    if section.type == expected_type:
                        if section.start >= segment.end:
                            break
                        if self.position <= section.start < section.end <= segment.end:
                            self.copy_raw(UNPARSED, section.start - self.position)
                            decode_section(section_index, section)
                    section_index += 1
                self.copy_raw(UNPARSED, segment.end - self.position)

    def read_sections(self, segments):
        tables = [segment for segment in segments if segment.kind == 15]
        count = tables[-1].size // 64 if tables else 0
        for section_index in range(count):
            kind, offset, size, info = struct.unpack_from(
                "<4xI16xQQ4xI", self.block, tables[-1].start + 64 * section_index
            )
            start = segments[0].start + offset
            byte_range = (start, start + size) if section_index and start + size <= len(self.block) else (0, 0)
            yield Section(kind, *byte_range, info if info < count else 0)

    def get_instruction_positions(self, section_index):
        """Return the block position of each instruction in a section."""
        section, code_segment = self.sections[section_index], self.instructions
        is_inside = code_segment and code_segment.start <= section.start and section.end <= code_segment.end
        return range(section.start, section.end - 15, 16) if is_inside else range(0)

    def read_instruction(self, position):
        return bytes(self.block[position : position + 16])

    def decode_capsule(self, section_index, section):
        if section.end - section.start >= 12:
            self.section = self.decode_field(HEADERS, 4, self.section + 1)
            self.decode_field(HEADERS, 4, 0xC0000001)
        self.linked_sections[section_index] = self.section if self.section < len(self.sections) else 0
        if section.end - section.start < 12 or not self.read_varint(HEADERS):
            return
        code, entries = list(self.get_instruction_positions(self.linked_sections[section_index])), []
        while code and read_little_endian(self.read_instruction(code[-1])) & 0xFFF == 0x918:
            code.pop()
        covered_count, width, covered_none = 0, 0, False
        while covered_count < len(code):
            rule = self.select_rule(self.read_instruction(code[covered_count]), covered_none)
            entries.append(self.build_entry(rule, code[covered_count], code[covered_count + max(rule.covered - 1, 0)]))
            self.mercury_offsets[code[covered_count]] = width
            covered_count, width, covered_none = covered_count + rule.covered, width + rule.width, not rule.covered
            self.coverage.add(("covered", min(rule.covered, 2)))
        bitmap = sum(1 << entry_index for entry_index, entry in enumerate(entries) if not entry)
        self.write_bytes(struct.pack("<I", len(entries)) + bitmap.to_bytes(-(-len(entries) // 32) * 4, "little"))
        self.write_bytes(b"".join(entries))
        assert self.position == section.end

    def select_rule(self, instruction, covered_none):
        low, high = read_little_endian(instruction[:8]), read_little_endian(instruction[8:])
        traits = (
            (low & 0xFFF) << 4
            | covered_none << 3
            | (low >> 12 & 7 == 7) << 2
            | (instruction[3] == 255) << 1
            | (instruction[4] == 255)
        )
        rules = self.rule_lists[compute_hash(traits << 44 | high & 0x1FFFC01FF00, 14)]
        if not rules:
            rules.append(self.read_rule())
        elif self.run:
            self.run -= 1
        else:
            self.run, rank = self.read_varint(RUNS), self.read_varint(RANKS)
            self.coverage.add(("rank", min(rank, 1)))
            rules.insert(0, rules.pop(rank) if rank else self.read_rule())
        return rules[0]

    def read_rule(self):
        size, width_units = divmod(self.read_varint(RULES), 4)
        if not size:
            return Rule(16 * width_units)
        covered, count, take = self.read_varint(RULES), self.read_varint(RULES), self.streams[RULES].take
        return Rule(
            16 * width_units, covered, take(size), tuple((*take(2), self.read_varint(RULES)) for _ in range(count))
        )

    def build_entry(self, rule, first, last):
        entry = bytearray(rule.template + bytes(8))
        for source, bits, destination in rule.links:
            self.coverage.add(("link", source >= 128))
            start = last if source >= 128 else first
            linked = (read_little_endian(self.block[start : start + 32]) >> (source & 127)) & ((1 << bits) - 1)
            word = slice(destination >> 3, (destination >> 3) + 8)
            entry[word] = ((read_little_endian(entry[word]) + (linked << (destination & 7))) % (1 << 64)).to_bytes(
                8, "little"
            )
        return bytes(entry[: len(rule.template)])

    def decode_attributes(self, section_index, section):
        if self.sections[section.info].type != CAPSULE:
            self.linked_sections[section.info] = section_index
        while section.end - self.position >= 4:
            self.decode_attribute(section.end, self.get_instruction_positions(section.info), INFO)

    def decode_attribute(self, end, code, section_type):
        form, attribute_id = self.copy_raw(ATTRIBUTES, 2)
        if form == 4 and attribute_id in ROW_SIZES and not self.read_varint(INSTRUCTION_OFFSETS):
            return self.decode_instruction_list(attribute_id, code)
        size = read_little_endian(self.copy_raw(ATTRIBUTES, 2))
        end = min(self.position + size, end) if form == 4 else self.position
        if attribute_id == 0x0A and end - self.position >= 4:
            self.symbols[section_type] = self.decode_field(COLUMNS, 4, self.symbols[section_type])
        return self.copy_raw(ATTRIBUTES, end - self.position)

    def decode_instruction_list(self, attribute_id, code):
        first, scan = self.position + 2, 0
        self.position = first
        while token := self.read_varint(INSTRUCTION_OFFSETS):
            self.coverage.add(("row", ROW_SIZES[attribute_id]))
            row, column_size = self.position, ROW_SIZES[attribute_id] - 4
            self.position += 4 * (attribute_id == 0x55)
            if token == 1:
                offset = self.decode_field(INSTRUCTION_OFFSETS, 4, scan)
            else:
                matches = [
                    position
                    for position in code[scan // 16 :]
                    if read_little_endian(self.read_instruction(position)) & 511 == token - 2
                ]
                offset = matches[self.read_varint(INSTRUCTION_OFFSETS)] - code.start
                self.write_bytes(struct.pack("<I", offset))
            is_instruction = offset % 16 == 0 and offset // 16 < len(code)
            scan = offset + 16 if is_instruction else scan
            if is_instruction and attribute_id == 0x39:
                instruction = self.read_instruction(code.start + offset)
                for width, predicted in (
                    (4, instruction[3]),
                    (4, read_little_endian(instruction[5:8], True)),
                    (2, 0),
                    (2, instruction[8] if instruction[0] & 1 else instruction[3]),
                ):
                    self.decode_field(COLUMNS, width, predicted)
            else:
                self.position = row if attribute_id == 0x55 else self.position
                self.copy_raw(COLUMNS, column_size)
            self.position = row + ROW_SIZES[attribute_id]
        self.block[first - 2 : first] = struct.pack("<H", self.position - first)

    def iter_reference_attributes(self, section):
        position = section.start
        while section.end - position >= 4:
            size = 4 + (read_little_endian(self.block[position + 2 : position + 4]) if self.block[position] == 4 else 0)
            yield bytes(self.block[position : position + size])
            position += size

    def decode_mercury_attributes(self, _, section):
        function = self.linked_sections[section.info] if self.sections[section.info].type == CAPSULE else 0
        references, code = (
            self.iter_reference_attributes(self.sections[self.linked_sections[function]]),
            self.get_instruction_positions(function),
        )
        while section.end - self.position >= 4:
            reference_count, is_edited = divmod(self.read_varint(HEADERS), 2)
            self.coverage.add(("reference", min(reference_count, 1), is_edited))
            if not reference_count:
                self.decode_attribute(section.end, range(0), MERCURY_INFO)
                continue
            reference, drift = [next(references) for _ in range(reference_count)][-1], 0
            self.write_bytes(reference[:4])
            for (word,) in struct.iter_unpack("<I", reference[4:]):
                if is_edited and (token := self.read_varint(MERCURY_DELTAS)):
                    drift += unzig(token - 1)
                    is_known = self.has_capsules and word // 16 < len(code)
                    word = drift + (self.mercury_offsets[code[word // 16]] if is_known else word)
                self.write_bytes(struct.pack("<I", word % (1 << 32)))
