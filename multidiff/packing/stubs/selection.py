"""Selects the stub for a file."""

from collections.abc import Iterable

from multidiff.core.loader import FULL, LEAN
from multidiff.encoding.tuning import Effort
from multidiff.packing.stubs import stub, windows_stub
from multidiff.runtime.codec_table import RARE_CODECS
from multidiff.runtime.hosts.elf.file import LinkedElf
from multidiff.runtime.hosts.linked import LinkedFile


def select_stub(file: LinkedFile, effort: Effort, codecs: Iterable[int] = ()) -> stub.Stub:
    """Return the smallest stub for `file` that decodes an archive with this `effort` and these `codecs`."""
    variant = LEAN if effort != "best" and RARE_CODECS.isdisjoint(codecs) else FULL
    return (
        stub.load_stub(file.image.machine, variant) if isinstance(file, LinkedElf) else windows_stub.load_stub(variant)
    )
