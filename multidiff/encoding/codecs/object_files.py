"""The encoders of the ELF, DWARF and cubin codecs, which serialize each object file of a block."""

from collections.abc import Callable

import numpy as np

from multidiff.core.codecs.cubin import encoder as cubin
from multidiff.core.codecs.dwarf import encoder as dwarf
from multidiff.core.codecs.dwarf.state import IN_SERIES, STAGED
from multidiff.core.codecs.elf import encoder as elf
from multidiff.core.support.arena import ScopedArena
from multidiff.encoding.codecs.interface import CodecInput, CodecOutput, UnsupportedSegmentsError, get_written_streams
from multidiff.runtime.errors import Malformed


def encode_elf(job: CodecInput) -> CodecOutput:
    with ScopedArena() as scratch:
        serializer = elf.create_encoder(job.block, scratch)
        _serialize_object_files(job, lambda first, end: elf.encode_object_file(serializer, job.block, first, end))
        return CodecOutput(get_written_streams(serializer, job.codec))


def encode_dwarf(job: CodecInput) -> CodecOutput:
    def serialize_object_file(first: int, end: int) -> None:
        try:
            referenced_offsets = dwarf.collect_references(serializer, job.block, first, end, IN_SERIES | STAGED)
        except Malformed:
            referenced_offsets = dwarf.collect_references(serializer, job.block, first, end, IN_SERIES)
        dwarf.encode_object_file(serializer, job.block, first, end, np.unique(referenced_offsets))

    with ScopedArena() as scratch:
        serializer = dwarf.create_encoder(job.block, scratch)
        _serialize_object_files(job, serialize_object_file)
        return CodecOutput(get_written_streams(serializer, job.codec))


def encode_cubin(job: CodecInput) -> CodecOutput:
    with ScopedArena() as scratch:
        serializer = cubin.create_encoder(job.block, scratch)
        _serialize_object_files(job, lambda first, end: cubin.encode_object_file(serializer, job.block, first, end))
        cubin.finish_encoding(serializer)
        return CodecOutput(get_written_streams(serializer, job.codec))


def _serialize_object_files(job: CodecInput, serialize_segments: Callable[[int, int], None]) -> None:
    image_indexes, segment_indexes = np.asarray(job.block.segments)["image"].copy(), job.segment_indexes
    images, unsupported_indexes = np.unique(image_indexes[segment_indexes]), []
    for first, end in zip(image_indexes.searchsorted(images), image_indexes.searchsorted(images, "right"), strict=True):
        try:
            serialize_segments(first, end)
        except Malformed:
            unsupported_indexes += segment_indexes[(segment_indexes >= first) & (segment_indexes < end)].tolist()
    if unsupported_indexes:
        raise UnsupportedSegmentsError(unsupported_indexes)
