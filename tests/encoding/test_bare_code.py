"""Tests for cubins and code objects that are embedded in a data section without a container."""

import random

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import multidiff
from multidiff.encoding.scan.container_search import find_containers
from scripts.fuzzing.mutation import mutate_bytes
from tests.builders import build_elf, build_fatbin, build_fatbin_entry, read_cubin, read_hsaco

NOISE = random.Random(0).randbytes(3001)


def compress_streaming(data):
    """Return a zstd frame without a content size field."""
    compressor = zstandard.ZstdCompressor(write_checksum=True).compressobj()
    return compressor.compress(data) + compressor.flush()


def build_host(*parts, machine=62, flags=2):
    return build_elf([(".rodata", 1, flags, NOISE[:5].join([b"", *parts, b""]))], machine=machine)


def list_targets(data):
    return [entry.target for container in find_containers(memoryview(data), None) for entry in container.entries]


CODE = {
    "sm_80": read_cubin(80),
    "sm_86": read_cubin(86),
    "sm_90": read_cubin(90),
    "gfx90a": read_hsaco("gfx90a"),
    "sm_120": read_cubin(120),
}
LIBRARY = build_host(
    CODE["sm_80"],
    zstandard.compress(CODE["sm_86"], 19),
    zstandard.compress(NOISE * 3),
    build_fatbin(build_fatbin_entry(90, CODE["sm_90"])),
    CODE["gfx90a"],
    compress_streaming(CODE["sm_120"]),
)


@pytest.mark.parametrize("options", [{}, {"repack": True}, {"effort": "fast"}], ids=str)
def test_bare_code_is_a_member_and_its_file_round_trips(encoded, options):
    archive = encoded({"lib.so": LIBRARY}, **options)
    archive.verify()
    assert {member.target: archive.read(member.name) for member in archive.members[1:]} == CODE
    assert archive.read("lib.so") == LIBRARY


def test_framed_code_is_decompressed_and_delta_coded(encoded):
    frame = zstandard.compress(read_cubin(86), 5)
    assert (
        encoded({"lib.so": build_host(read_cubin(80), frame)}).size
        < encoded({"lib.so": build_host(read_cubin(80))}).size + len(frame) / 2
    )


def test_bare_code_is_not_thinned_and_survives_merge(tmp_path):
    library = build_host(read_cubin(80), zstandard.compress(read_cubin(90)), read_hsaco("gfx90a"))
    first, second = (
        multidiff.encode(path, path.with_suffix(".mdiff")).path for path in _write_inputs(tmp_path, library)
    )
    with multidiff.open(multidiff.merge([first, second], tmp_path / "merged.mdiff").path) as archive:
        assert archive.extract(tmp_path / "out", "9.0")[0].path.read_bytes() == library
        assert not archive.gaps("9.0").emptied
    assert multidiff.thin(tmp_path / "a.so", tmp_path / "thin.so", arch="9.0").path.read_bytes() == library


def _write_inputs(directory, library):
    (directory / "a.so").write_bytes(library)
    (directory / "b.txt").write_bytes(NOISE)
    return directory / "a.so", directory / "b.txt"


def test_inspect_counts_bare_code_as_device_code(cli, tmp_path):
    (tmp_path / "lib.so").write_bytes(LIBRARY)
    report = cli("inspect", "lib.so").stdout.decode()
    assert all(target in report for target in CODE)


@pytest.mark.parametrize(
    "data",
    [
        build_host(read_cubin(80)[:-20]),
        build_host(zstandard.compress(read_cubin(80))[:-20] + NOISE),
        build_host(build_elf([(".text", 1, 6, b"\xc3")])),
        build_host(zstandard.compress(build_elf([(".text", 1, 6, b"\xc3")]))),
        build_host(zstandard.compress(read_cubin(80) + bytes(1 << 27))),
        build_host(read_cubin(80), machine=190),
        build_host(read_cubin(80), flags=6),
    ],
    ids=["truncated", "truncated frame", "host code", "framed host code", "bomb", "in GPU code", "among instructions"],
)
def test_false_signature_match_is_plain_data(data):
    assert list_targets(data) == []


@given(st.randoms(use_true_random=True))
def test_detected_ranges_are_within_file(rng):
    data = build_host(
        mutate_bytes(build_elf([(".text", 1, 6, NOISE[:64])], machine=190), rng),
        mutate_bytes(zstandard.compress(read_cubin(90)), rng),
    )
    assert all(
        container.size > 0 and container.byte_range.end <= len(data)
        for container in find_containers(memoryview(data), None)
    )
