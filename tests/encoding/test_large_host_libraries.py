"""Tests the splitting of host libraries that exceed one block, with a piece size of a few kilobytes."""

import lzma
import random

import pytest

import multidiff
from multidiff.encoding.plan import splitting
from multidiff.runtime.formats import elf
from tests import builders
from tests.forging import disassemble_archive

FUNCTION_COUNT = 600


def build_library(tool, directory, *options, first_index=0):
    """Compile a library whose functions have varied names and sizes, and return its bytes."""
    functions = []
    for index in range(first_index, FUNCTION_COUNT):
        rng = random.Random(index)
        statements = "".join(f"x = g(x ^ {rng.randrange(99)});" for _ in range(rng.randrange(1, 9)))
        functions.append(f"int f{rng.getrandbits(rng.randrange(40, 99)):x}(int x) {{ {statements} return x; }}")
    (directory / "library.c").write_text("\n".join(["int g(int);", *functions]))
    tool("gcc", "-shared", "-fPIC", "-nostdlib", *options, "library.c", "-o", "library.so", cwd=directory)
    return (directory / "library.so").read_bytes()


@pytest.fixture(scope="module")
def library(tool, tmp_path_factory):
    return build_library(tool, tmp_path_factory.mktemp("library"), "-g")


def get_section_blocks(archive_path, data, name):
    """Return the blocks that store section `name` of `data`, which is the archive's only blob."""
    [section], blocks, start = elf.parse(memoryview(data)).find_sections(name), set(), 0
    for piece in disassemble_archive(archive_path).tables["pieces"]:
        if start < section.offset + section.size and section.offset < start + piece["size"]:
            blocks.add(int(piece["block"]))
        start += piece["size"]
    return blocks


def encode_library(directory, data, name="library.mdiff", **options):
    (directory / "library.so").write_bytes(data)
    return multidiff.encode(directory / "library.so", directory / name, force=True, **options)


def test_linked_sections_share_a_block(library, tmp_path, small_blocks):
    small_blocks(6000)
    path = encode_library(tmp_path, library).path
    with multidiff.open(path) as archive:
        assert archive.read("library.so") == library
    for names in (
        (".eh_frame", ".eh_frame_hdr", ".dynsym", ".dynstr", ".gnu.hash", ".symtab", ".strtab"),
        (".debug_info", ".debug_abbrev", ".debug_line", ".debug_str"),
    ):
        assert len(set().union(*(get_section_blocks(path, library, name) for name in names))) == 1
    assert len(get_section_blocks(path, library, ".text")) > 1


def test_splitting_adds_little_to_the_size(library, tmp_path, small_blocks):
    whole_size = encode_library(tmp_path, library).archive_size
    small_blocks(6000)
    split_size = encode_library(tmp_path, library).archive_size
    assert split_size < min(1.3 * whole_size, len(lzma.compress(library)))


def test_tables_beyond_the_group_limit_are_split(library, tmp_path, small_blocks):
    small_blocks(2000)
    path = encode_library(tmp_path, library).path
    assert disassemble_archive(path).tables["blocks"]["size"].max() <= 21 * 2000
    with multidiff.open(path) as archive:
        assert archive.read("library.so") == library


@pytest.mark.parametrize("base_has_groups", [False, True])
def test_update_follows_the_pieces_of_its_base(library, tool, tmp_path, small_blocks, monkeypatch, base_has_groups):
    small_blocks(6000)
    with monkeypatch.context() as patch:
        if not base_has_groups:
            patch.setattr(splitting, "find_linked_groups", lambda *_: [])
        base = encode_library(tmp_path, library, "base.mdiff")
    changed = build_library(tool, tmp_path, "-g", first_index=3)
    update = encode_library(tmp_path, changed, base=base.path)
    assert update.archive_size < 0.5 * base.archive_size


@pytest.mark.parametrize("code", [b"\xc3", b""], ids=["library", "separate debug file"])
def test_dwarf_beyond_the_group_limit_has_large_pieces(tmp_path, small_blocks, code):
    small_blocks(2000)
    sections = [(".debug_info", 1, 0, random.Random(1).randbytes(45_000)), (".debug_str", 1, 0, b"name\0" * 3000)]
    data = builders.build_elf([(".text", 1, elf.SHF_EXECINSTR, code), *sections])
    path = encode_library(tmp_path, data).path
    assert [len(get_section_blocks(path, data, name)) for name, *_ in sections] == [3, 1]
