"""The error message when more blocks fail than the ring buffer of failure values can hold."""

import numpy as np

import multidiff
from multidiff.core.support.failures import RING_SIZE
from multidiff.runtime.reader import Reader
from tests.forging import disassemble_archive

BLOCK_COUNT = 3 * RING_SIZE


def test_first_failed_blocks_keep_their_values(tmp_path):
    (tmp_path / "a").write_bytes(b"contents")
    parts = disassemble_archive(multidiff.encode([tmp_path / "a"], tmp_path / "a.mdiff").path)
    parts.tables["blocks"], parts.blocks = np.repeat(parts.tables["blocks"], BLOCK_COUNT), parts.blocks * BLOCK_COUNT
    parts.tables["blocks"]["checksum"][1:] ^= 1
    with Reader(parts.assemble()) as reader:
        messages = reader.decode_blocks(range(BLOCK_COUNT), lambda *_: None, 2, None)
    assert len(messages) == BLOCK_COUNT - 1
    for block in range(1, RING_SIZE):
        assert messages[block] == f"block {block} fails its checksum"
