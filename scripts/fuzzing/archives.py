"""The fuzz target for the C entry points. libFuzzer mutates whole archives in a separate program."""

import hashlib
import itertools
import os
import struct
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from multidiff.core.storage.streams import Coding
from multidiff.encoding.write.index_builder import ROW_DTYPES, serialize_index
from multidiff.encoding.write.stream_coding import CodedStream, join_streams
from multidiff.runtime.schema import NONE, TABLES
from scripts.fuzzing import FUZZ_DIRECTORY, ROOT
from scripts.fuzzing.instrumenting import link_instrumented
from tests.forging import ArchiveParts, disassemble_archive, restore_blocks

_MAX_INPUT_SIZE = 1 << 16


def _make_uncompressed_frame(content: bytes) -> bytes:
    """Wrap `content` in a raw zstd frame, so that a mutation changes one field and not everything after it."""
    single_segment, is_last_raw_block = 0xA0, 1
    block_header = (len(content) << 3 | is_last_raw_block).to_bytes(3, "little")
    return struct.pack("<BI", single_segment, len(content)) + block_header + content


def _split_into_blocks(parts: ArchiveParts) -> Iterator[ArchiveParts]:
    """Yield each block with its ancestors as a single-file archive: first as stored, then with raw streams."""
    restored, rows = restore_blocks(parts), parts.tables["blocks"]
    for block in range(len(rows)):
        chain = [block]
        while rows["parent"][chain[0]] != NONE:
            chain.insert(0, rows["parent"][chain[0]])
        tables = {name: np.zeros(0, row) for name, row in ROW_DTYPES.items()} | {"blocks": rows[chain]}
        for name in ("pieces", "files"):
            tables[name] = np.array([tuple(column.default for column in TABLES[name])], ROW_DTYPES[name])
        tables["blocks"]["parent"], tables["blocks"]["target"] = range(NONE, len(chain) - 1), NONE
        tables["pieces"]["block"], tables["pieces"]["size"] = len(chain) - 1, rows["size"][block]
        tables["files"]["link"] = tables["files"]["target"] = NONE
        yield (single := ArchiveParts(["a"], tables, [parts.blocks[ancestor] for ancestor in chain]))
        streams = {key: restored[block].get_stream(key) for key in range(len(restored[block].streams))}
        single.replace_block(-1, join_streams({k: CodedStream(Coding.RAW, s) for k, s in streams.items() if s}))
        yield single


def _generate_seeds() -> Iterator[bytes]:
    for path in sorted((ROOT / "tests/golden").glob("*.mdiff")):
        parts = disassemble_archive(path)
        yield path.read_bytes()
        for variant in itertools.chain([parts], _split_into_blocks(parts)):
            yield variant.assemble(_make_uncompressed_frame(serialize_index(variant.index)))
    yield from map(Path.read_bytes, sorted((ROOT / "tests/refused").glob("*.mdiff")))


def fuzz_archives(corpus: Path, options: Sequence[str], sanitizer_options: str) -> int:
    harness = ("-fsanitize=fuzzer", f"-I{ROOT}/multidiff/runtime", ROOT / "tests/c/fuzz_archive.c")
    program = link_instrumented(["multidiff.core.api.c"], FUZZ_DIRECTORY / "read_everything", *harness)
    corpus.mkdir(exist_ok=True)
    for seed in (seed for seed in _generate_seeds() if len(seed) <= _MAX_INPUT_SIZE):
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    default_options = [
        f"-max_len={_MAX_INPUT_SIZE}",
        "-timeout=60",
        "-entropic_scale_per_exec_time=1",
        f"-artifact_prefix={corpus}-",
    ]
    return subprocess.call(
        [program, *default_options, *options, corpus], env=os.environ | {"ASAN_OPTIONS": sanitizer_options}
    )
