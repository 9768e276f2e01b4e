"""The encoder of the bytes codec, which copies each segment to the stream for its kind."""

from multidiff.core.codecs.generic import STREAM_OF_KIND
from multidiff.core.codecs.interface import STREAM_COUNTS
from multidiff.encoding.codecs.interface import CodecInput, CodecOutput


def encode_segments(job: CodecInput) -> CodecOutput:
    parts: list[list[memoryview]] = [[] for _ in range(STREAM_COUNTS[job.codec])]
    data = job.data.data
    for start, size, kind in job.segments[["start", "size", "kind"]].tolist():
        parts[STREAM_OF_KIND[kind]].append(data[start : start + size])
    return CodecOutput([b"".join(stream) for stream in parts])
