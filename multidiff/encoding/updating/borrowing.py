"""Borrowed blocks: index rows whose bytes are stored in a base, and which can be parents of new blocks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from multidiff.core.codecs.interface import Block, Codec
from multidiff.encoding.arrays import copy_with_padding
from multidiff.encoding.codecs.interface import CodecInput, UnsupportedSegmentsError
from multidiff.encoding.codecs.registry import ENCODERS
from multidiff.encoding.plan.planner import PlannedBlock
from multidiff.encoding.updating.base import BaseBlock, BasePiece
from multidiff.encoding.write.block_decoder import RestoredBlock
from multidiff.encoding.write.block_encoder import ParentState
from multidiff.encoding.write.index_builder import WrittenBlock
from multidiff.runtime.ranges import Range

_CODECS_WITH_ADVISORY_STATE = [codec for codec, encoder in ENCODERS.items() if encoder.has_advisory_state]


class BorrowedBlock(PlannedBlock):
    """A block of a base. `pieces` lists only the pieces that the update uses."""

    def __init__(self, base_block: BaseBlock) -> None:
        super().__init__([])
        self.is_ancestor = False
        """Whether a new block descends from this block."""
        self._base_block = base_block
        self._offsets: list[int] = []
        self._codec_bytes: list[Mapping[int, int]] = []

    def add_piece(self, base_piece: BasePiece, codec_bytes: Mapping[int, int]) -> None:
        self.pieces.append(base_piece.piece)
        self._offsets.append(base_piece.offset)
        self._codec_bytes.append(codec_bytes)

    @property
    def size(self) -> int:
        return self._base_block.size

    @property
    def offsets(self) -> Sequence[int]:
        return self._offsets

    @property
    def target(self) -> None:
        return None

    @property
    def written_block(self) -> WrittenBlock:
        rows, block_index = self._base_block.reader.index.blocks, self._base_block.block_index
        digest = rows.digest_low[block_index], rows.digest_high[block_index]
        return WrittenBlock(Range(0, 0), 0, digest, self._codec_bytes, self._base_block.base, block_index)

    def restore_parent_state(self, parent: ParentState | None) -> ParentState | None:
        """Recreate the state that the block's encoder passed to its children. Return None if no new block needs it."""
        if not self.is_ancestor:
            return None
        with self._base_block.reader.report_damage():
            stored = self._base_block.reader.read_stored_block(self._base_block.block_index)
            restored = RestoredBlock(stored, self.size, parent.restored if parent else None)
        segments = np.asarray(restored.segments).copy()
        states: dict[int, Any] = {}
        if Codec.INSTRUCTIONS in segments["codec"]:
            states[Codec.INSTRUCTIONS] = restored
        if advisory_codecs := [codec for codec in _CODECS_WITH_ADVISORY_STATE if codec in segments["codec"]]:
            block = Block(data=copy_with_padding(restored.rebuild().data), segments=segments)
            contexts_by_offset = {
                base_piece.offset + segment.start: segment.codec_context
                for base_piece in self._base_block.pieces
                for segment in base_piece.piece.segments
            }
            codec_contexts = [contexts_by_offset.get(start) for start in segments["start"].tolist()]
            for codec in advisory_codecs:
                inherited = parent.encoder_states.get(codec) if parent else None
                with suppress(UnsupportedSegmentsError):
                    states[codec] = (
                        ENCODERS[codec].encode(CodecInput(block, codec, inherited, codec_contexts=codec_contexts)).state
                    )
        return ParentState(restored, states)
