import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import FIXTURES, SAMPLE
from tests.strategies import draw_mutations

SAMPLE_PTX = SAMPLE / "nvidia/kernels-compute_80.ptx"
HEADER = b".version 8.0\n.target sm_80\n"
NUMBERS = st.one_of(st.integers(0, 12), st.integers(0, 10**8)).map(lambda number: b"%d" % number)
WORDS = [
    b"%r",
    b"%rd",
    b"%p",
    b"%envreg",
    b"$L__BB",
    b"LBB",
    b"_",
    b"[",
    b"+",
    b"-",
    b"]",
    b"0",
    b", ",
    b"\n",
    b"\r\n",
    b"\r",
]
PTX_LIKE = st.lists(
    st.one_of(st.sampled_from([*WORDS, b".entry", b".func", b"// "]), NUMBERS, st.binary(max_size=3)), max_size=200
)


@given(PTX_LIKE, PTX_LIKE)
def test_codec_accepts_any_text(encoded, first, second):
    files = {"a.ptx": HEADER + b"".join(first), "b.ptx": HEADER.replace(b"80", b"90") + b"".join(first + second)}
    archive = encoded(files)
    assert {member.name: archive.read(member.name) for member in archive.members} == files
    assert all(list(member.codecs) == ["ptx"] for member in archive.members)


@given(draw_mutations([SAMPLE_PTX, FIXTURES / "other/clang.ptx"]))
def test_mutated_ptx_round_trips(encoded, data):
    assert encoded({"mutated.ptx": data}).read() == data


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: b"\xef\xbb\xbf/* \xc3\xa9 .target sm_10 */\n" + text,
        lambda text: text.rstrip() + b"\0\0",
        lambda text: text.replace(b".target sm_80", b".target\tsm_80, debug // note"),
    ],
)
def test_formatting_does_not_affect_target_or_size(encoded, reformat):
    archive = encoded({"k.ptx": reformat(SAMPLE_PTX.read_bytes())})
    assert archive.read(arch="compute_80") == reformat(SAMPLE_PTX.read_bytes())
    assert archive.size < 1.1 * encoded({"k.ptx": SAMPLE_PTX.read_bytes()}).size


def test_renumbered_registers_add_few_bytes(encoded):
    shifted = re.sub(rb"%rd(\d+)", lambda match: b"%%rd%d" % (int(match[1]) + 7), SAMPLE_PTX.read_bytes())
    archive = encoded({"a.ptx": SAMPLE_PTX.read_bytes(), "b.ptx": shifted.replace(b"sm_80", b"sm_90a")})
    assert archive.targets == ("compute_80", "compute_90a")
    assert min(archive.costs[target] for target in archive.targets) < 200
