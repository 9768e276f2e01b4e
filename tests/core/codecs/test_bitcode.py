import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import multidiff
from multidiff.core.codecs.bitcode import items as layout
from multidiff.encoding.codecs.bitcode.parsing import read_items
from multidiff.encoding.scan import bitcode
from tests.builders import FIXTURES, SAMPLE
from tests.strategies import draw_mutations

BITCODE_FILES = sorted([*SAMPLE.glob("bitcode/*"), *FIXTURES.glob("bitcode/*.bc")])
CHAR6 = bytes(layout.CHAR6_ALPHABET)


class ReferenceBitWriter:
    """A slow reference implementation of a bitstream writer."""

    def __init__(self, pads_vbrs):
        self.value = self.size = 0
        self.pads_vbrs = pads_vbrs

    def write_fixed(self, value, width):
        self.value |= value << self.size
        self.size += width

    def write_vbr(self, value, width):
        continuation_bit = 1 << (width - 1)
        while value >= continuation_bit:
            self.write_fixed((value % continuation_bit) | continuation_bit, width)
            value //= continuation_bit
        self.write_fixed(value | (continuation_bit * self.pads_vbrs), width)
        self.write_fixed(0, width * self.pads_vbrs)

    def align_to_word(self):
        self.size += -self.size % 32


SCALARS = st.one_of(
    st.tuples(st.just(layout.LITERAL), st.integers(0, 2**64 - 1)),
    st.tuples(st.just(layout.FIXED), st.integers(0, 32)),
    st.tuples(st.just(layout.VBR), st.sampled_from([0, 2, 3, 6, 17, 32])),
    st.just((layout.CHAR6, 0)),
)
TRAILING_FIELDS = st.one_of(
    st.just([]), st.just([(layout.BLOB, 0)]), SCALARS.map(lambda element: [(layout.ARRAY, 0), element])
)
OPERAND_VALUES = st.one_of(st.integers(0, 70), st.integers(0, 2**64 - 1))


def write_scalar(draw, bits, kind, width):
    if kind == layout.CHAR6:
        bits.write_fixed(draw(st.integers(0, 63)), 6)
    elif kind == layout.FIXED:
        bits.write_fixed(draw(st.integers(0, 2**width - 1)), width)
    elif kind == layout.VBR and width:
        bits.write_vbr(draw(OPERAND_VALUES), width)


def write_definition(bits, fields):
    bits.write_vbr(len(fields), 5)
    for kind, value in fields:
        bits.write_fixed(*((1, 1) if kind == layout.LITERAL else (kind << 1, 4)))
        if kind in (layout.LITERAL, layout.FIXED, layout.VBR):
            bits.write_vbr(value, 8 if kind == layout.LITERAL else 5)


def write_abbreviated(draw, bits, fields):
    for kind, width in fields:
        if kind == layout.BLOB:
            bits.write_vbr(len(blob := draw(st.binary(max_size=60))), 6)
            bits.align_to_word()
            bits.write_fixed(int.from_bytes(blob, "little"), 8 * len(blob))
            bits.align_to_word()
        elif kind == layout.ARRAY:
            bits.write_vbr(length := draw(st.integers(0, 20)), 6)
            for _ in range(length):
                write_scalar(draw, bits, *fields[-1])
            return
        write_scalar(draw, bits, kind, width)


def write_block(draw, bits, outer_width, depth):
    width, abbreviations = draw(st.integers(4, 9)), []
    bits.write_fixed(layout.ENTER_BLOCK, outer_width)
    bits.write_vbr(draw(st.sampled_from([8, 11, 12, 14, 15, 16, 17, 18, 23, 25, 99])), 8)
    bits.write_vbr(width, 4)
    bits.align_to_word()
    length_position, bits.size = bits.size, bits.size + 32
    for action in draw(st.lists(st.sampled_from("dduuaaab"), max_size=10)):
        if action == "d":
            abbreviations.append(draw(st.lists(SCALARS, min_size=1, max_size=5)) + draw(TRAILING_FIELDS))
            bits.write_fixed(layout.DEFINE_ABBREVIATION, width)
            write_definition(bits, abbreviations[-1])
        elif action == "a" and abbreviations:
            value = draw(st.integers(0, len(abbreviations) - 1))
            bits.write_fixed(layout.FIRST_ABBREVIATION + value, width)
            write_abbreviated(draw, bits, abbreviations[value])
        elif action == "b" and depth < 3:
            write_block(draw, bits, width, depth + 1)
        else:
            operands = draw(st.lists(OPERAND_VALUES, max_size=18))
            bits.write_fixed(layout.UNABBREVIATED, width)
            for value in (draw(st.integers(0, 70)), len(operands), *operands):
                bits.write_vbr(value, 6)
    bits.write_fixed(layout.END_BLOCK, width)
    bits.align_to_word()
    bits.value |= ((bits.size - length_position - 32) // 32) << length_position


@st.composite
def bitstreams(draw, pads_vbrs):
    bits = ReferenceBitWriter(pads_vbrs)
    for _ in range(draw(st.integers(1, 3))):
        write_block(draw, bits, 2, 0)
    return bitcode.MAGIC + bits.value.to_bytes(bits.size // 8, "little")


@given(bitstreams(pads_vbrs=False))
def test_codec_accepts_any_valid_bitstream(encoded, data):
    archive = encoded({"random.bc": data})
    assert archive.read() == data
    assert archive.members[0].codecs == {"bytes": 4, "bitcode": len(data) - 4}


@given(bitstreams(pads_vbrs=True))
def test_padded_vbrs_fall_back_to_bytes_codec(encoded, data):
    archive = encoded({"padded.bc": data})
    assert archive.read() == data
    assert list(archive.members[0].codecs) == ["bytes"]


@given(draw_mutations(BITCODE_FILES))
def test_mutated_bitcode_round_trips(encoded, data):
    assert encoded({"real.bc": BITCODE_FILES[0].read_bytes(), "mutated.bc": data}).read("mutated.bc") == data


def iter_records(data):
    """Yield the block ID, the code and the operands of each record."""
    for module in bitcode.find_modules(memoryview(data)):
        items, blocks, item = read_items(data[module.start : module.end]).items.tolist(), [], 0
        while item < len(items):
            identifier, code, count = items[item : item + 3]
            if identifier < layout.DEFINE_ABBREVIATION:
                blocks = [*blocks, code] if identifier == layout.ENTER_BLOCK else blocks[:-1]
            elif identifier > layout.DEFINE_ABBREVIATION and blocks[-1] != layout.BLOCKINFO:
                yield blocks[-1], code, items[item + 3 : item + 3 + count]
            item += 3 + count


@pytest.mark.parametrize(
    "path", [path for path in BITCODE_FILES if path.name != "two-modules.bc"], ids=lambda path: path.name
)
def test_reader_matches_bcanalyzer(tool, path):
    dump = tool("llvm-bcanalyzer-22", "-dump", "-disable-histogram", path)
    lines = re.findall(r"^ +<(?!BLOCKINFO|BITCODE_WRAPPER)\w+((?: \w+=-?\d+)*)(?: \(offset match\))?/>(.*)", dump, re.M)
    parsed_records = list(iter_records(path.read_bytes()))
    assert len(parsed_records) == len(lines) > 500
    for (block, code, operands), (attributes, line_suffix) in zip(parsed_records, lines, strict=True):
        expected = [int(value) for value in re.findall(r"op\d+=(-?\d+)", attributes)]
        # The first operands of these records are derived, and a blob adds one operand.
        derived = {layout.MODULE: 2, layout.VALUE_NAMES: 2, layout.METADATA: len(operands) * (code == 39)}.get(block, 0)
        has_blob = "blob data" in line_suffix or "num-strings" in line_suffix
        assert operands[derived : len(operands) - has_blob] == expected[derived:]


def test_offsets_are_derived():
    parsed_records = list(iter_records((FIXTURES / "bitcode/clang22-debug.bc").read_bytes()))
    function_offsets = [
        operands[1] for block, code, operands in parsed_records if (block, code) == (layout.VALUE_NAMES, 3)
    ]
    name_offsets = [operands[0] for block, code, operands in parsed_records if (block, code) == (layout.MODULE, 8)]
    (node_offsets,) = [
        operands[1:] for block, code, operands in parsed_records if (block, code) == (layout.METADATA, 39)
    ]
    assert set(function_offsets) == set(name_offsets) == {0}
    assert node_offsets.count(0) > 0.95 * len(node_offsets) > 50


def test_target_is_read_from_target_cpu_not_file_name(encoded):
    files = {"a.bc": (SAMPLE / "bitcode/kernels-gfx942.bc").read_bytes(), "gfx90a.bc": BITCODE_FILES[-1].read_bytes()}
    assert [member.target for member in encoded(files).members] == ["gfx942", BITCODE_FILES[-1].stem.partition("-")[2]]


def test_split_module_keeps_compression_ratio(tmp_path, small_blocks):
    inputs = {name: FIXTURES / f"bitcode/clang{name}-debug.bc" for name in ("14", "16")}
    unsplit_size = multidiff.encode(inputs, tmp_path / "whole").archive_size
    small_blocks(8192)
    with multidiff.open(multidiff.encode(inputs, tmp_path / "cut").path) as archive:
        assert len(archive._index.blocks) >= 8
        for member in archive.members:
            assert archive.read(member.name) == inputs[member.target].read_bytes()
            assert member.codecs["bytes"] == 4
        assert archive.size < 1.6 * unsplit_size
