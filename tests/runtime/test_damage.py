import random

import pytest

import multidiff
from tests.builders import read_hsaco, read_tree, write_tree
from tests.forging import disassemble_archive
from tests.refused import generate as refused

NOISE = random.Random(0).randbytes(300)
FILES = {"a": NOISE, "b": NOISE[:200] + b"!" + NOISE[200:], "c": random.Random(1).randbytes(100)}


@pytest.fixture
def intact_archive(tmp_path):
    root = write_tree(tmp_path / "in", FILES)
    return multidiff.encode({name: root / name for name in FILES}, tmp_path / "intact.mdiff").path.read_bytes()


def find_readable_members(data):
    """Return the names of the members that can still be read, after checking their contents."""
    readable_names = set()
    try:
        archive = multidiff.open(data)
    except multidiff.DamagedArchiveError:
        return readable_names
    with pytest.raises(multidiff.DamagedArchiveError):
        archive.verify(threads=1)
    for name, contents in FILES.items():
        try:
            assert archive.read(name) == contents
            readable_names.add(name)
        except multidiff.DamagedArchiveError as error:
            assert error.members == (name,)
    return readable_names


def test_every_bit_flip_is_detected_and_leaves_readable_members(intact_archive):
    for bit in range(8 * len(intact_archive)):
        damaged = bytearray(intact_archive)
        damaged[bit // 8] ^= 1 << (bit % 8)
        assert find_readable_members(damaged)


def test_every_truncation_is_detected_and_keeps_earlier_members(intact_archive):
    counts = [len(find_readable_members(intact_archive[:size])) for size in range(1, len(intact_archive))]
    assert counts == sorted(counts) and set(counts) == {0, 1, 2, 3}


def test_check_envelope_detects_every_truncation(intact_archive):
    multidiff.open(intact_archive).check_envelope()
    for size in range(1, len(intact_archive)):
        with pytest.raises(multidiff.DamagedArchiveError):
            multidiff.open(intact_archive[:size]).check_envelope()


def test_appended_bytes_are_detected(intact_archive):
    assert find_readable_members(intact_archive + b"extra") == set(FILES)


def test_intact_members_are_extracted_and_damaged_ones_are_named(intact_archive, tmp_path, cli):
    offset = intact_archive.index(NOISE[:50])
    (tmp_path / "damaged.mdiff").write_bytes(intact_archive[:offset] + bytes(8) + intact_archive[offset + 8 :])
    for command in (["extract", "damaged.mdiff", "-C", "out"], ["verify", "damaged.mdiff"]):
        message = cli(*command, status=1).stderr
        assert "damaged.mdiff: the archive is damaged" in message and "lost: a, b" in message
    assert read_tree(tmp_path / "out") == {"c": FILES["c"]}
    assert not cli("extract", "damaged.mdiff", "a", "-c", status=1).stdout


def test_corruption_with_valid_checksum_never_returns_wrong_data(tmp_path):
    root = write_tree(tmp_path, {"k.o": read_hsaco("gfx90a")})
    data = multidiff.encode(root / "k.o", tmp_path / "k.mdiff").path.read_bytes()
    parts = disassemble_archive(data)
    stored, error_count = parts.blocks[0], 0
    for position in range(0, len(stored), 23):
        block = stored[:position] + bytes([stored[position] ^ 4]) + stored[position + 1 :]
        parts.replace_block(0, block)
        try:
            assert multidiff.open(parts.assemble()).read() == read_hsaco("gfx90a")
        except multidiff.DamagedArchiveError:
            error_count += 1
    assert error_count > len(stored) // 30


@pytest.mark.parametrize("data", [b"", b"PK\x03\x04" + bytes(100), read_hsaco("gfx90a")])
def test_other_formats_raise_not_an_archive(data):
    with pytest.raises(multidiff.NotAnArchiveError):
        multidiff.open(data)


@pytest.mark.parametrize("name", refused.UNSUPPORTED)
def test_newer_archive_is_not_reported_as_damaged(name):
    with pytest.raises(multidiff.NewerArchiveError, match="needs a newer multidiff"):
        multidiff.open(refused.DIRECTORY / f"unsupported-{name}.mdiff")


@pytest.mark.parametrize("operation", [multidiff.Archive.verify, multidiff.Archive.read], ids=["verify", "read"])
@pytest.mark.parametrize("name", refused.BAD)
def test_invalid_archive_is_rejected_with_specific_cause(name, operation):
    with pytest.raises(multidiff.DamagedArchiveError, match=refused.BAD[name][1]):
        operation(multidiff.open(refused.DIRECTORY / f"bad-{name}.mdiff"))
