"""The kernel that encodes records with the context-mixing model."""

from multidiff.core.codecs.instructions.mixed.record_coder import code_mixed_records
from multidiff.core.codecs.instructions.records import CodeState
from multidiff.core.language import Bytes, vectorised
from multidiff.core.support.arena import Arena
from multidiff.core.support.failures import require

IS_ENCODING = True


@vectorised
def encode_mixed_records(code: CodeState, buffer: Bytes, scratch: Arena) -> Bytes:
    """Return the coded records as a slice of `buffer`. Fail if `buffer` is too small."""
    size = code_mixed_records(code, buffer, scratch)
    require(size <= len(buffer), "mixed instructions need {} bytes, buffer has {}", size, len(buffer))
    return buffer[:size]
