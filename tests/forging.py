"""Disassembles an archive, so that a test can reassemble it with invalid contents and valid checksums."""

import zlib
from dataclasses import dataclass

import numpy as np

from multidiff.encoding.write.block_decoder import RestoredBlock
from multidiff.encoding.write.envelope import build_envelope
from multidiff.encoding.write.index_builder import ROW_DTYPES, IndexTables, encode_index
from multidiff.runtime.reader import Reader


@dataclass
class ArchiveParts:
    strings: list
    tables: dict
    blocks: list

    @property
    def index(self):
        return IndexTables(self.strings, self.tables)

    def replace_block(self, block_index, stored):
        self.blocks[block_index] = stored
        self.tables["blocks"]["stored_size"][block_index] = len(stored)
        self.tables["blocks"]["checksum"][block_index] = zlib.crc32(stored)

    def serialize_index(self):
        return encode_index(self.index)

    def assemble(self, stored_index=None, **header):
        header_bytes, footer_bytes = build_envelope(
            self.serialize_index() if stored_index is None else stored_index, **{"features": 1} | header
        )
        return header_bytes + b"".join(self.blocks) + footer_bytes


def disassemble_archive(source):
    with Reader(source) as reader:
        index = reader.index
        columns = {
            name: [getattr(getattr(index, name), column) for column in row.names] for name, row in ROW_DTYPES.items()
        }
        tables = {name: np.array(list(zip(*columns[name], strict=True)), row) for name, row in ROW_DTYPES.items()}
        blocks = [
            reader.read_stored_block(block) if size else b"" for block, size in enumerate(index.blocks.stored_size)
        ]
        return ArchiveParts(list(index.strings), tables, blocks)


def restore_blocks(parts):
    restored = []
    for stored, (parent, size) in zip(parts.blocks, parts.tables["blocks"][["parent", "size"]].tolist(), strict=True):
        restored.append(RestoredBlock(stored, size, restored[parent] if parent >= 0 else None))
    return restored
