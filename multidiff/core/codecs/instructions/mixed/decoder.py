"""The kernel that decodes records with the context-mixing model."""

from multidiff.core.codecs.instructions.mixed.record_coder import code_mixed_records
from multidiff.core.codecs.instructions.records import CodeState
from multidiff.core.language import Bytes, vectorised
from multidiff.core.support.arena import Arena


@vectorised
def decode_mixed_records(code: CodeState, data: Bytes, scratch: Arena) -> None:
    code_mixed_records(code, data, scratch)
