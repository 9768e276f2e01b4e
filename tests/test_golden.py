"""Every later release must read the released archives completely. Never regenerate them to make these tests pass."""

import hashlib
import io
import itertools
import json
import sys

import pytest

import multidiff
from multidiff.core.codecs.interface import CODEC_OF_KIND, Kind
from multidiff.encoding.write.stream_coding import Coding
from multidiff.runtime.containers.model import Compression, ContainerKind
from multidiff.runtime.links import resolve_links
from multidiff.runtime.schema import NONE
from tests.builders import ROOT, read_tree
from tests.forging import disassemble_archive, restore_blocks

GOLDEN = sorted((ROOT / "tests/golden").glob("*.mdiff"))


def compute_digest(contents):
    return contents if isinstance(contents, str) else hashlib.sha256(contents).hexdigest()


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_golden_archive_extracts_correctly(path, tmp_path):
    expected = json.loads(path.with_suffix(".json").read_text())
    with multidiff.open(path) as archive:
        archive.verify()
        archive.extract(tmp_path)
        actual = read_tree(tmp_path) | {
            member.name: archive.read(member.name) for member in archive.members if member.container
        }
        equivalent = {member.name for member in archive.members if not member.exact}
        links = {member.name: member.link for member in archive.members if member.link}
    if sys.platform == "win32":
        expected |= {name: expected[resolve_links(name, links)[-1]] for name in links}
    assert actual.keys() == expected.keys()
    assert {name for name in actual if compute_digest(actual[name]) != expected[name]} <= equivalent
    for name in equivalent:
        with multidiff.open(multidiff.encode(tmp_path / name, tmp_path / "again.mdiff", force=True).path) as reencoded:
            code = [compute_digest(reencoded.read(member.name)) for member in reencoded.members[1:]]
        assert sorted(code) == sorted(value for key, value in expected.items() if key.startswith(f"{name}-"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/golden/packed-*.sha256")), ids=lambda path: path.stem)
def test_golden_packed_file_restores_original(path):
    (packed,) = (candidate for candidate in path.parent.glob(f"{path.stem}.*") if candidate != path)
    with multidiff.open(packed) as archive:
        archive.verify()
        assert compute_digest(archive.read(archive.members[0].name)) == path.read_text().strip()


def iter_codings(stored):
    file = io.BytesIO(stored)

    def read_varint():
        byte = file.read(1)[0]
        return byte if byte < 0x80 else (byte & 0x7F) | (read_varint() << 7)

    while file.tell() < len(stored):
        coding, size = read_varint() % 4, read_varint()
        coding, size = (coding, size) if size else (read_varint(), read_varint())
        yield coding
        file.read(size)


def test_golden_archives_cover_the_format():
    codings, kinds, containers, compressions, slots = set(), set(), set(), set(), set()
    for path in GOLDEN:
        parts = disassemble_archive(path)
        for stored, restored in zip(parts.blocks, restore_blocks(parts), strict=True):
            kinds.update(restored.segments[["kind", "codec"]].tolist())
            codings.update(iter_codings(stored))
        containers.update(parts.tables["containers"]["kind"].tolist())
        compressions.update(parts.tables["entries"][["compression", "opened"]].tolist())
        entry_rows = parts.tables["entries"][["container", "position", "compression", "opened", "recipe"]].tolist()
        shared = (row for row, next_row in itertools.pairwise(entry_rows) if row == next_row and row[2])
        slots.update((bool(is_decompressed), recipe != NONE) for *_, is_decompressed, recipe in shared)
    assert kinds >= set(enumerate(CODEC_OF_KIND))
    assert {kind for kind, _ in kinds} == set(Kind)
    assert codings == set(Coding) and containers == set(ContainerKind)
    # Shared slots occur still compressed, decompressed with a recipe, and decompressed without one.
    assert slots == {(False, False), (True, True), (True, False)}
    assert compressions >= {
        (compression, is_decompressed)
        for compression in (Compression.ZSTD, Compression.LZ4)
        for is_decompressed in (0, 1)
    }
