"""Which blocks a decode job caches, and how it divides its threads."""

import zlib

import numpy as np
import pytest

import multidiff
from multidiff.core.archive.cache import FORM_COUNT, REBUILT, RESTORED
from multidiff.core.archive.decoding import DecodeWorker, create_job, decode_next, finish_job
from multidiff.core.archive.demand import count_pending_reads
from multidiff.core.archive.opening import close_archive, open_archive
from multidiff.core.storage.source import ArchiveSource
from multidiff.core.support.arena import ScopedArena
from multidiff.runtime.schema import NONE
from tests.forging import disassemble_archive

CONTENT = b"contents"


@pytest.fixture
def open_blocks(tmp_path):
    """Opens an archive of equal blocks. Each row has a block's parent, its target and its number of entries."""
    (tmp_path / "a").write_bytes(CONTENT)
    parts, opened = disassemble_archive(multidiff.encode([tmp_path / "a"], tmp_path / "a.mdiff").path), []

    def open_rows(*rows, predicts_reads=True):
        parents, targets, entry_counts = zip(*rows, strict=True)
        parts.tables["blocks"], parts.blocks = np.repeat(parts.tables["blocks"], len(rows)), parts.blocks * len(rows)
        parts.tables["blocks"]["parent"], parts.tables["blocks"]["target"] = parents, targets
        data = parts.assemble()
        archive = open_archive(ArchiveSource(memory=data, size=len(data)), 1 << 20)
        opened.append((archive, data))
        if predicts_reads:
            count_pending_reads(archive.demand, archive.index, archive.arena)
            archive.demand.pending_reads[:] = entry_counts
        return archive

    yield open_rows
    for archive, _ in opened:
        close_archive(archive)


def decode_blocks(archive, blocks, thread_count=1):
    """Decode `blocks` with one worker. Returns the thread share of each block that succeeded."""
    shares, worker = {}, DecodeWorker()
    with ScopedArena() as arena:
        job = create_job(archive, np.array(blocks, np.int64), True, thread_count, arena)
        while (block := decode_next(job, worker)) != NONE:
            assert bytes(worker.data) == CONTENT
            shares[block] = worker.thread_count
        finish_job(job)
    return shares


def list_cached_blocks(archive):
    return [divmod(slot, FORM_COUNT) for slot in np.flatnonzero(archive.cache.slots).tolist()]


def test_a_block_is_cached_until_its_last_entry_is_read(open_blocks):
    archive = open_blocks((NONE, 0, 2), (NONE, 0, 1))
    decode_blocks(archive, [0, 1])
    assert list_cached_blocks(archive) == [(0, REBUILT)]
    assert decode_blocks(archive, [0]) and not list_cached_blocks(archive)


def test_an_ancestor_is_cached_only_for_unread_blocks_of_a_target_in_use(open_blocks):
    archive = open_blocks((NONE, NONE, 1), (0, NONE, 1), (1, 0, 1), (0, 0, 1))
    decode_blocks(archive, [2])
    assert list_cached_blocks(archive) == [(0, RESTORED)]
    assert decode_blocks(archive, [3]) and not list_cached_blocks(archive)


def test_without_a_prediction_every_block_and_ancestor_is_cached(open_blocks):
    archive = open_blocks((NONE, NONE, 1), (0, 0, 1), predicts_reads=False)
    decode_blocks(archive, [1])
    assert list_cached_blocks(archive) == [(0, RESTORED), (1, REBUILT)]


@pytest.mark.parametrize(
    ("parents", "thread_count", "expected"),
    [((NONE, 0, 1), 8, [8, 8, 8]), ((NONE, 0, 0), 8, [8, 4, 8]), ((NONE, NONE, NONE), 2, [1, 1, 2])],
)
def test_threads_are_divided_among_the_blocks_that_are_ready(open_blocks, parents, thread_count, expected):
    archive = open_blocks(*((parent, 0, 1) for parent in parents))
    assert decode_blocks(archive, [0, 1, 2], thread_count) == dict(enumerate(expected))


def test_a_block_that_differs_from_its_content_checksum_fails(open_blocks):
    archive = open_blocks((NONE, 0, 1), (NONE, 0, 1))
    archive.content_checksums = np.array([zlib.crc32(CONTENT) ^ 1, zlib.crc32(CONTENT)], np.uint32)
    assert list(decode_blocks(archive, [0, 1])) == [1]
