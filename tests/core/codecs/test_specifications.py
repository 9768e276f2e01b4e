"""Checks that the specifications of the instruction and cubin codecs are complete and correct enough for a second
decoder.
"""

import random
import re
import struct

import numpy as np
import pytest

from multidiff.encoding.segments import Kind
from multidiff.encoding.segments import Segment as FoundSegment
from tests.builders import ROOT
from tests.core.codecs.plain import cubin, instructions
from tests.core.codecs.plain.conventions import Segment
from tests.core.codecs.test_every_codec import encode_and_check
from tests.forging import disassemble_archive, restore_blocks

INSTRUCTIONS, CUBIN = 1, 6
MOV, BARRIER, LOAD, EXIT, NOP = 0x202, 0x5A7, 0x981, 0x94D, 0x918


def decode_with_reference(restored, parent, coverage):
    """Zero the block's instruction and cubin segments, and check that the reference decoders restore them."""
    expected = restored.rebuild().tobytes()
    segments = [Segment(*row) for row in np.asarray(restored.segments)[list(Segment._fields)].tolist()]
    block, code = bytearray(expected), None
    for segment in (segment for segment in segments if segment.codec in (INSTRUCTIONS, CUBIN)):
        block[segment.start : segment.end] = bytes(segment.size)
    if code_segments := [segment for segment in segments if segment.codec == INSTRUCTIONS]:
        code = instructions.decode([restored.get_stream(64 * INSTRUCTIONS + n) for n in range(4)], parent, coverage)
        instructions.assemble(
            code.shapes, code.records[len(parent.records) if parent else 0 :], code_segments, block, coverage
        )
    if any(segment.codec == CUBIN for segment in segments):
        cubin.CubinDecoder(
            [restored.get_stream(64 * CUBIN + n) for n in range(9)], block, segments, coverage
        ).decode_block()
    assert block == expected
    return code


def get_covered_cases(coverage, name):
    return {case[1:] for case in coverage if case[0] == name}


def decode_golden_archives(*names):
    """Check the archives' blocks with the reference decoders, and return the cases of the format that occurred."""
    coverage = set()
    for name in names:
        parts, codes = disassemble_archive(ROOT / "tests/golden" / f"{name}.mdiff"), {}
        for index, restored in enumerate(restore_blocks(parts)):
            codes[index] = decode_with_reference(restored, codes.get(parts.tables["blocks"]["parent"][index]), coverage)
    return coverage


def test_reference_decoder_reads_golden_three_pass_scripts():
    coverage = decode_golden_archives("three-passes")
    counts = {name: len(get_covered_cases(coverage, name)) for name in ("model kind", "event", "register", "value")}
    assert counts == {"model kind": 1, "event": 15, "register": 32, "value": 16} and ("model kind", 2) in coverage


def test_reference_decoders_read_golden_archives():
    coverage = decode_golden_archives("machine-code", "other")
    counts = {
        name: len(get_covered_cases(coverage, name))
        for name in ("event", "register", "value", "kind", "rank", "link", "reference")
    }
    assert counts == {"event": 15, "register": 32, "value": 16, "kind": 8, "rank": 2, "link": 2, "reference": 3}


def build_sass(operation, *operands):
    return struct.pack("<H", 0x7000 | operation) + bytes(operands).ljust(14, b"\0")


def test_block_with_thousands_of_shapes_decodes():
    code, coverage = (
        b"".join(
            build_sass(0x200 + index % 1100 * 3 % 0xE00, 1, 2, 3, 0, 0, 0, 0, index // 1100) for index in range(2200)
        ),
        set(),
    )
    decode_with_reference(
        encode_and_check(code * 2, [FoundSegment(0, 2 * len(code), Kind.SASS)])[2].restored, None, coverage
    )
    assert (4,) in get_covered_cases(coverage, "digits of a shape")


def test_jump_into_ancestor_decodes():
    old = b"".join(build_sass(0x200 + index, index, 1) for index in range(120))
    new = b"".join(build_sass(0x300 + index % 97, index % 251, 2) for index in range(1500)) + old[-30 * 16 :]
    parent, coverage = encode_and_check(old, [FoundSegment(0, len(old), Kind.SASS)])[2], set()
    child = encode_and_check(new, [FoundSegment(0, len(new), Kind.SASS)], parent)[2]
    decode_with_reference(child.restored, decode_with_reference(parent.restored, None, set()), coverage)
    assert (14,) in get_covered_cases(coverage, "event")


def build_attribute(attribute_id, *words):
    return struct.pack(f"<BBH{len(words)}I", 4, attribute_id, 4 * len(words), *words)


def build_unusual_cubin():
    """Return sections, with their kinds and types, that use the features missing from the compiled samples."""
    code = [
        build_sass(MOV, 1, 2),
        build_sass(BARRIER, 3, 4, 5, 0xF0, 0xFF, 0xFF, 7),
        build_sass(LOAD, 8, 9),
        build_sass(MOV, 3, 4),
    ] * 2
    label, two, single = b"\x31" + bytes(15), b"\x51\x01\x41\x0b\x00\x02", b"\x41\x0b\x40\x01"
    capsule = struct.pack("<4I", 1, 0xC0000001, 9, 1 << 8) + (label + single + two + single) * 2
    barriers = build_attribute(0x39, 16, 4, 0xFFFFFFF0, 7 << 16, 80, 9, 1, 2, 3, 0, 0, 0)
    lists = (
        build_attribute(0x44, 32, 0xFF, 96, 1) + build_attribute(0x55, 7, 48, 8, 0) + build_attribute(0x1C, 128, 5000)
    )
    others = build_attribute(0x0A, 5, 6) + b"\x03\x19\x08\x00" + build_attribute(0x44, 16)
    mercury_attributes = (
        build_attribute(0x44, 48, 0xFF, 160, 1)
        + build_attribute(0x1C, 128, 5000)
        + build_attribute(0x0A, 9)
        + build_attribute(0x28, 16)
    )
    return [
        (Kind.SASS, 1, 0, b"".join([*code, build_sass(EXIT), build_sass(NOP), build_sass(NOP)])),
        (Kind.MERCURY, cubin.CAPSULE, 0, capsule),
        (Kind.FUNCTION_INFO, cubin.INFO, 1, barriers + lists + others),
        (Kind.MERCURY_INFO, cubin.MERCURY_INFO, 2, mercury_attributes),
    ]


def decode_cubin(sections, coverage, corrupt=lambda data: data):
    data, headers, segments = b"", bytes(64), []
    for kind, section_type, info, contents in sections:
        headers += struct.pack("<4xI16xQQ4xI16x", section_type, len(data), len(contents), info)
        segments.append(FoundSegment(len(data), len(contents), kind))
        data += contents
    segments.append(FoundSegment(len(data), len(headers), Kind.SECTION_HEADERS))
    decode_with_reference(encode_and_check(corrupt(data + headers), segments)[2].restored, None, coverage)


def test_unusual_cubin_features_decode():
    decode_cubin(build_unusual_cubin(), coverage := set())
    assert get_covered_cases(coverage, "covered") == {(0,), (1,), (2,)}
    assert get_covered_cases(coverage, "row") == {(4,), (8,), (16,)}


@pytest.mark.parametrize("seed", range(4))
def test_corrupted_cubins_decode(seed):
    rng = random.Random(seed)

    def corrupt(data):
        corrupted = bytearray(data)
        for _ in range(rng.randrange(1, 12)):
            corrupted[rng.randrange(len(data))] = rng.choice([0, 1, 2, 3, 4, 16, 0x44, 0x51, rng.randrange(256)])
        return bytes(corrupted)

    for _ in range(25):
        decode_cubin(build_unusual_cubin(), set(), corrupt)


def read_example(page):
    return (ROOT / "docs/format" / page).read_text().partition("## Example")[2]


@pytest.mark.parametrize("is_single_pass", [True, False])
def test_instruction_example_decodes(is_single_pass):
    documented = re.findall(r"stream \d: ((?: +[0-9A-F]{2})+)", read_example("instructions.md"))
    templates, layouts, script, *three_pass_streams = map(bytes.fromhex, documented)
    streams = [templates, layouts + bytes(22), *([script, b""] if is_single_pass else three_pass_streams)]
    code, block = instructions.decode(streams, None, set()), bytearray(12)
    instructions.assemble(code.shapes, code.records, [Segment(0, 12, Kind.AARCH64, 0, 0, INSTRUCTIONS)], block, set())
    assert struct.unpack("<3I", block) == (0x91002020, 0x91002020, 0x91004020)


def test_cubin_example_decodes():
    example = read_example("cubin.md")
    names = re.findall(r"\d `([A-Z_]+)`", (ROOT / "docs/format/cubin.md").read_text())
    documented = dict(re.findall(r"\| `([A-Z_]+)` \| ([^|]+)", example))
    streams = [bytes.fromhex(re.sub("[`,]", "", documented.get(name, ""))) for name in names]
    code = build_sass(MOV, 5) + build_sass(MOV, 6) + build_sass(EXIT)
    rows = [(0, 0, 0, 0), (1, 0, 48, 0), (cubin.INFO, 48, 8, 1), (cubin.CAPSULE, 56, 24, 0)]
    block = bytearray(code + bytes(32) + b"".join(struct.pack("<4xI16xQQ4xI16x", *row) for row in rows))
    segment_rows = [(0, 48, 12, INSTRUCTIONS), (48, 8, 37, CUBIN), (56, 24, 2, CUBIN), (80, 256, 15, 4)]
    segments = [Segment(start, size, kind, 0, 0, codec) for start, size, kind, codec in segment_rows]
    cubin.CubinDecoder(streams, block, segments, set()).decode_block()
    assert block[48:80] == bytes.fromhex("".join(re.findall(r"^    \w+: +(.*)", example, re.MULTILINE)))
