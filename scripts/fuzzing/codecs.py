"""The fuzz target for the parsers, the codecs and the runtime. Checksums are repaired or bypassed."""

import functools
import os
import random
import tempfile
from pathlib import Path

import numpy as np

import multidiff
from multidiff.core.codecs.interface import CODEC_OF_KIND, STREAMS_PER_CODEC
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.write import frames
from multidiff.encoding.write.block_decoder import RestoredBlock
from multidiff.encoding.write.index_builder import serialize_index
from multidiff.encoding.write.stream_coding import CodedStream, Coding, join_streams
from multidiff.runtime.errors import Malformed
from multidiff.runtime.parallel import NO_PARENT
from scripts.fuzzing import ROOT
from scripts.fuzzing.cases import Case
from scripts.fuzzing.mutation import mutate_bytes
from tests.forging import ArchiveParts, disassemble_archive, restore_blocks


@functools.cache
def _load_archives() -> list[ArchiveParts]:
    return [disassemble_archive(path) for path in sorted((ROOT / "tests" / "golden").glob("*.mdiff"))]


@functools.cache
def _load_blocks() -> list[tuple[bytes, RestoredBlock, RestoredBlock | None]]:
    blocks = []
    for parts in _load_archives():
        restored = restore_blocks(parts)
        parents = [None if parent == NO_PARENT else restored[parent] for parent in parts.tables["blocks"]["parent"]]
        blocks += zip(parts.blocks, restored, parents, strict=True)
    return blocks


@functools.cache
def _read_corpus_files(*patterns: str) -> list[bytes]:
    return [path.read_bytes() for pattern in patterns for path in sorted((ROOT / "corpora").glob(pattern))]


@functools.cache
def _load_container_files() -> list[bytes]:
    """Return real container files, and small synthetic ones in the formats that no installed tool writes."""
    from tests import builders

    kernels = {(f"lib#{unit}", gpu): gpu.encode() * 20 for unit in range(2) for gpu in ("gfx90a", "gfx942")}
    bundle = builders.build_hip_bundle({"gfx90a": b"first", "gfx942": b"second"}, alignment=8)
    fatbin = builders.build_fatbin(
        *(builders.build_fatbin_entry(sm, b"code" * 9, flags=builders.ZSTD) for sm in (80, 90))
    )
    data = b"other".join([fatbin, bundle, builders.build_compressed_bundle(bundle), fatbin])
    return [
        *_read_corpus_files("fixtures/containers/*", "fixtures/windows/*"),
        *(builders.build_kpack(kernels, compressed) for compressed in (False, True)),
        builders.build_universal({0x01000007: b"intel", 0x0100000C: b"arm"}),
        builders.build_elf([(".ldata", 1, 3, data)]),
    ]


def _decode_block(stored: bytes, size: int, parent: RestoredBlock | None) -> str:
    try:
        RestoredBlock(stored, size, parent).rebuild()
    except Malformed:
        return "refused"
    return "decoded"


def _fuzz_streams(rng: random.Random) -> str:
    """Mutate one decompressed stream of a block, and decode the block."""
    _, block, parent = rng.choice(_load_blocks())
    streams = {key: stream for key in range(len(block.streams)) if (stream := block.get_stream(key))}
    codec = rng.choice(sorted({key // STREAMS_PER_CODEC for key in streams}))
    key = rng.choice([key for key in streams if key // STREAMS_PER_CODEC == codec])
    streams[key] = mutate_bytes(streams[key], rng)
    return _decode_block(
        join_streams({key: CodedStream(Coding.RAW, data) for key, data in streams.items()}), block.size, parent
    )


def _fuzz_blocks(rng: random.Random) -> str:
    stored, block, parent = rng.choice(_load_blocks())
    return _decode_block(mutate_bytes(stored, rng), block.size, parent)


def _fuzz_index(rng: random.Random) -> str:
    parts = rng.choice(_load_archives())
    forged = parts.assemble(frames.compress(mutate_bytes(serialize_index(parts.index), rng), 1))
    try:
        with multidiff.open(forged) as archive, tempfile.TemporaryDirectory() as directory:
            if archive.members and archive.costs and rng.random() < 0.3:
                member = rng.choice(archive.members)
                archive.extract(Path(directory, "out"), member.target, names=member.container or member.name, threads=1)
                assert os.listdir(directory) == ["out"]
                archive.read(member.name)
    except multidiff.MultidiffError:
        return "refused"
    return "decoded"


def _fuzz_parsers(rng: random.Random) -> str:
    """Pass mutated real code through every codec's encoder, which checks its own round trip."""
    from multidiff.encoding.arrays import copy_with_padding
    from multidiff.encoding.codecs.interface import SEGMENT_ROW
    from multidiff.encoding.scan.identity import identify_file
    from multidiff.encoding.scan.segmenter import find_segments
    from multidiff.encoding.tuning import ARCHIVE_TUNINGS
    from multidiff.encoding.write.block_encoder import encode_block

    patterns = ("fixtures/bitcode/*", "fixtures/debug/*", "fixtures/other/*.[chp][ust]*", "sample/cpu/*/*")
    data = mutate_bytes(rng.choice(_read_corpus_files(*patterns)), rng) or b"\0"
    identify_file(memoryview(data))
    with ForeignReader() as mach_o_reader:
        detected = find_segments(memoryview(data), mach_o_reader)
    segments = np.array([(*segment[:5], CODEC_OF_KIND[segment.kind]) for segment in detected], SEGMENT_ROW)
    codecs = segments["codec"].copy()
    contexts = [segment.codec_context for segment in detected]
    _, parent_state = encode_block(copy_with_padding(data), segments, contexts, None, ARCHIVE_TUNINGS["fast"])
    assert parent_state.restored.rebuild().tobytes() == data
    return "rewritten" if (segments["codec"] == codecs).all() else "fell back"


def _fuzz_containers(rng: random.Random) -> str:
    from multidiff.encoding.scan.container_search import find_containers
    from multidiff.runtime.hosts.growth import find_growable_offsets

    data = mutate_bytes(rng.choice(_load_container_files()), rng)
    with ForeignReader() as mach_o_reader:
        containers = find_containers(memoryview(data), mach_o_reader)
    find_growable_offsets(memoryview(data), containers)
    if not containers or rng.random() > 0.05:
        return "parsed"
    with tempfile.TemporaryDirectory() as directory:
        (source := Path(directory, "input")).write_bytes(data)
        summary = multidiff.encode(
            source, Path(directory, "archive"), effort="fast", repack=rng.random() < 0.5, threads=1
        )
        with multidiff.open(summary.path) as archive:
            archive.verify(threads=1)
            assert archive.read("input") == data or not archive.members[0].exact
            if archive.targets:
                archive.extract(Path(directory, "thin"), [rng.choice(archive.targets)], allow_missing=True, threads=1)
    return "thinned"


_STRATEGY_WEIGHTS = {_fuzz_streams: 50, _fuzz_blocks: 20, _fuzz_index: 12, _fuzz_parsers: 5, _fuzz_containers: 13}


def fuzz_codecs(case: Case, directory: Path) -> str:
    """These inputs have few fixed fields, so `case` only seeds the random mutations."""
    (strategy,) = case.rng.choices(list(_STRATEGY_WEIGHTS), list(_STRATEGY_WEIGHTS.values()))
    return f"{strategy.__name__.removeprefix('_fuzz_')}: {strategy(case.rng)}"
