"""Finds cubins and AMD code objects that are embedded in a file's data without a container, plain or in a zstd frame.

Each counts as a container with one entry and no metadata. It is never thinned, because the code that loads it may
depend on its size.
"""

import heapq
import re
from collections.abc import Iterator, Sequence

import zstandard

from multidiff.encoding.scan.identity import identify_file
from multidiff.runtime import limits
from multidiff.runtime.containers.model import Compression, Container, ContainerKind, Entry, Pinning
from multidiff.runtime.formats import elf
from multidiff.runtime.ranges import Range, find_uncovered_ranges

_GPU_HEADER = re.compile(
    re.escape(elf.MAGIC) + rb"\x02\x01\x01.{11}[%b]\0" % bytes([elf.EM_CUDA, elf.EM_AMDGPU]), re.DOTALL
)
_FRAME = re.compile(re.escape(zstandard.FRAME_HEADER))
_MAX_FALSE_MATCHES = 1024
# The decompressor gets small chunks, so that the output of a decompression bomb stays small.
_INPUT_CHUNK_SIZE = 2048


def find_bare_code(data: memoryview, section: elf.Section, containers: Sequence[Container]) -> Iterator[Container]:
    """Yield the code in `section` of the object file `data`, outside `containers`. GPU objects are skipped."""
    if not _GPU_HEADER.match(data):
        occupied_ranges = [Range(0, section.offset), *(container.byte_range for container in containers)]
        for gap in find_uncovered_ranges(occupied_ranges, section.offset + section.size):
            yield from _search_range(data, gap)


def _search_range(data: memoryview, byte_range: Range) -> Iterator[Container]:
    data, start, false_match_count = data[: byte_range.end], byte_range.start, 0
    match_iterators = (pattern.finditer(data, start) for pattern in (_GPU_HEADER, _FRAME))
    for match in heapq.merge(*match_iterators, key=re.Match.start):
        if (offset := match.start()) < start:
            continue
        is_frame = match.re is _FRAME
        code, size = _read_zstd_frame(data[offset:]) if is_frame else read_elf_file(data[offset:])
        identity, start = identify_file(code), offset + size
        if identity.target:
            compression = Compression.ZSTD if is_frame else Compression.NONE
            entry = Entry(0, size, len(code), identity.target, identity.suffix, compression)
            yield Container(ContainerKind.BUNDLE_SECTION, offset, size, size, [entry], pinned=Pinning.WHOLE)
        elif (false_match_count := false_match_count + 1) == _MAX_FALSE_MATCHES:
            return


def read_elf_file(data: memoryview) -> tuple[memoryview, int]:
    """Return the ELF file at the start of `data` and its size, or an empty result if it is invalid or truncated."""
    image = elf.parse(data)
    if not image or not image.sections:
        return data[:0], 0
    ends = [
        image.section_table + len(image.sections) * elf.SECTION_ROW.size,
        image.program_table + image.program_count * elf.PROGRAM_ROW.size,
        *(
            section.offset + section.size
            for section in image.read_section_headers()
            if section.type != elf.SHT_NOBITS and section.size
        ),
    ]
    size = max(ends) if max(ends) <= len(data) else 0
    return data[:size], size


def _read_zstd_frame(data: memoryview) -> tuple[memoryview, int]:
    """Return the GPU code in the zstd frame at the start of `data`, and the frame's size.

    If the frame holds no GPU code, return an empty view and the number of bytes consumed.
    """
    decompressor, code, consumed_size = zstandard.ZstdDecompressor().decompressobj(), bytearray(), 0
    for start in range(0, len(data), _INPUT_CHUNK_SIZE):
        end = min(start + _INPUT_CHUNK_SIZE, len(data))
        try:
            code += decompressor.decompress(data[start:end])
        except zstandard.ZstdError:
            break
        is_code = len(code) < elf.HEADER_SIZE or _GPU_HEADER.match(code)
        if not is_code or len(code) > min(end * limits.MAX_VENDOR_EXPANSION, limits.MAX_UNPACKED_SIZE):
            break
        if decompressor.eof:
            return memoryview(code if _GPU_HEADER.match(code) else b""), end - len(decompressor.unused_data)
        consumed_size = end
    return data[:0], consumed_size
