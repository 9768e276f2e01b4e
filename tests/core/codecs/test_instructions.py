import platform
import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multidiff.core.codecs.instructions.front_ends.disassembler import MAXWELL
from multidiff.core.codecs.interface import CODEC_OF_KIND, Codec
from multidiff.encoding.arrays import copy_with_padding
from multidiff.encoding.codecs.instructions import compute_instruction_indexes
from multidiff.encoding.codecs.interface import SEGMENT_ROW
from multidiff.encoding.scan.segmenter import find_segments
from multidiff.encoding.segments import Kind, Segment
from tests.builders import FIXTURES, ROOT, SAMPLE
from tests.core.codecs.test_every_codec import encode_and_check, get_fixture_segments

UNUSUAL_X86_INSTRUCTIONS = """
    movabs $0x1122334455667788, %rax; movabs 0x1122334455667788, %al; movw $1, (%rax,%r12,8); enter $8, $0; ret $8
    testb $1, (%rsp); testw $1, %cx; notl 4(,%rbx,2); lock cmpxchg16b (%rdi); rep movsb; fldt -8(%rbp); bswap %r9
    shld $3, %eax, %ebx; crc32b %al, %ecx; palignr $4, %xmm9, %xmm1; endbr64; vzeroupper
    vpcmov %xmm1, %xmm2, %xmm3, %xmm4
    vpternlogd $0x96, 64(%rax){1to16}, %zmm30, %zmm17{%k1}{z}; vgatherdps (%rax,%zmm20,4), %zmm1{%k2}; kmovw %k1, %eax
    vaddph %zmm1, %zmm2, %zmm3; tdpbf16ps %tmm0, %tmm1, %tmm2; rorx $5, %r8, %r15; jmp *8(%rip); nopw %cs:0(%rax,%rax,1)
"""


def find_instruction_addresses(path):
    data, addresses = copy_with_padding(path.read_bytes()), []
    code_segments = [
        candidate
        for candidate in find_segments(memoryview(path.read_bytes()), None)
        if CODEC_OF_KIND[candidate.kind] == 1
    ]
    segments = np.array([(*segment[:5], 1) for segment in code_segments], SEGMENT_ROW)
    for segment in segments:
        indexes = compute_instruction_indexes(data, segment, segment["kind"])
        addresses += (segment["address"] + np.flatnonzero(indexes[:-1] >= 0)).tolist()
    return addresses


def find_objdump_addresses(tool, path):
    listing = tool("llvm-objdump-22", "-d", "-z", path)
    gpu_addresses = re.findall(r"// ([0-9A-F]{12}):", listing)
    # objdump prints a lock prefix as a separate instruction, so the address after it is dropped.
    lines = re.findall(r"^ *([0-9a-f]+):.*\t(\S+)", listing, re.M)
    prefixed = {int(address, 16) + 1 for address, mnemonic in lines if mnemonic == "lock"}
    cpu_addresses = [address for address, _ in lines if int(address, 16) not in prefixed]
    return [int(address, 16) for address in gpu_addresses or cpu_addresses]


@pytest.mark.parametrize(
    "path",
    [*sorted(SAMPLE.glob("amdgpu/*")), FIXTURES / "other/gfx803.hsaco", *sorted(SAMPLE.glob("cpu/*/*"))],
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_instruction_lengths_match_objdump(tool, path):
    expected = find_objdump_addresses(tool, path)
    assert len(expected) > 500
    assert find_instruction_addresses(path) == expected


def test_lengths_of_unusual_x86_instructions(tool, tmp_path):
    (tmp_path / "odd.s").write_text(UNUSUAL_X86_INSTRUCTIONS)
    tool("llvm-mc-22", "-triple=x86_64", "-filetype=obj", "odd.s", "-o", "odd.o", cwd=tmp_path)
    assert find_instruction_addresses(tmp_path / "odd.o") == find_objdump_addresses(tool, tmp_path / "odd.o")


def read_largest_code_segment(path):
    segment = max(
        (candidate for candidate in get_fixture_segments()[path] if CODEC_OF_KIND[candidate.kind] == 1),
        key=lambda segment: segment.size,
    )
    return path.read_bytes()[segment.start : segment.end]


def test_register_renaming_is_predicted_from_the_parent():
    code = read_largest_code_segment(SAMPLE / "nvidia/kernels-sm_86.cubin")
    renamed = np.frombuffer(code, np.uint8).reshape(-1, 16).copy()
    permutation = np.arange(256)
    permutation[1:64] = np.random.default_rng(0).permutation(permutation[1:64])
    renamed[:, 2:4] = permutation[renamed[:, 2:4]]
    segments = [Segment(0, len(code), Kind.SASS)]
    standalone_size = encode_and_check(renamed.tobytes(), segments)[0]
    assert (
        encode_and_check(renamed.tobytes(), segments, encode_and_check(code, segments)[2])[0] < 0.45 * standalone_size
    )


def test_pascal_code_is_smallest_with_the_maxwell_front_end():
    path = FIXTURES / "other/kernels-sm_60.cubin"
    (segment,) = (segment._replace(start=0) for segment in get_fixture_segments()[path] if segment.kind == Kind.SASS)
    size, codecs, _ = encode_and_check(code := read_largest_code_segment(path), [segment])
    assert codecs == [Codec.INSTRUCTIONS]
    assert size < encode_and_check(code, [segment], disabled_codec=Codec.INSTRUCTIONS)[0]
    assert size < encode_and_check(code, [segment._replace(codec_context=None)])[0]


def check_maxwell_round_trip(data):
    """`encode_and_check` verifies the bytes. The codec check fails if the front end declined `data`."""
    _, codecs, _ = encode_and_check(data, [Segment(0, len(data), Kind.SASS, codec_context=MAXWELL)])
    assert codecs == [Codec.INSTRUCTIONS]


@given(st.binary(min_size=1, max_size=500))
def test_arbitrary_bytes_round_trip_through_the_maxwell_front_end(data):
    check_maxwell_round_trip(data)


def test_every_maxwell_opcode_round_trips_with_random_operands():
    rng = np.random.default_rng(0)
    # A segment with over 1,000 new shapes may be declined as data, so each segment has 512 of the 8,192 opcodes.
    for opcodes in np.arange(1 << 13, dtype=np.uint64).reshape(-1, 512):
        groups = np.frombuffer(rng.bytes(32 * len(opcodes)), "<u8").reshape(-1, 4).copy()
        groups[:, 1:] = ((groups[:, 1] >> np.uint64(13)) | (opcodes << np.uint64(51)))[:, None]
        check_maxwell_round_trip(groups.tobytes())


@pytest.mark.parametrize("opcode", [0x3A, 0x3B, 0x84, 0x85])
def test_evex_prefix_before_a_comparison_opcode_round_trips(opcode):
    """Data in `.text` can parse this way. `reg` and `vvvv` must not both go into register field 2."""
    code = bytes([0x62, 0x68, 0xE9, 0x06, opcode, 0xE5])
    assert encode_and_check(code, [Segment(0, len(code), Kind.X86_64)])[1] == [Codec.INSTRUCTIONS]


def test_one_inserted_instruction_gives_a_small_delta():
    code = read_largest_code_segment(SAMPLE / "cpu/x86-64-v3/libkernels.so")
    parent = encode_and_check(code, [Segment(0, len(code), Kind.X86_64)])[2]
    assert encode_and_check(b"\x90" + code, [Segment(0, len(code) + 1, Kind.X86_64)], parent)[0] < 120


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has a second variant of the decoder")
def test_golden_script_decodes_without_avx2(tool):
    archive = ROOT / "tests/golden/three-passes.mdiff"
    tool("qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-m", "multidiff.runtime", "verify", archive)
