"""One small archive for code built for many GPUs and CPUs, from which any one target is rebuilt.

multidiff.encode(["gfx90a/k.o", "gfx942/k.o"], "k.mdiff")
with multidiff.open("k.mdiff") as archive:
    code = archive.read(arch="gfx90a")
"""

from typing import TYPE_CHECKING

from multidiff.checkout import rebuild_if_stale
from multidiff.runtime.errors import (
    DamagedArchiveError,
    InputError,
    MultidiffError,
    NewerArchiveError,
    NotAnArchiveError,
    OutputError,
    SelectionError,
    WrongBaseError,
)
from multidiff.runtime.lazy import create_lazy_getattr
from multidiff.runtime.version import __version__

rebuild_if_stale()

# These are imported on first use, so that a program that only reads never loads the encoder.
if TYPE_CHECKING:
    from multidiff.encoding.encoder import Summary, encode
    from multidiff.encoding.merging.merger import merge
    from multidiff.inspection import Inspection, inspect
    from multidiff.packing.outcomes import Outcome, Packed, Staying
    from multidiff.packing.packer import pack
    from multidiff.packing.thinner import thin
    from multidiff.packing.unpacker import unpack
    from multidiff.runtime import Archive, Base, Extracted, Gap, Gaps, Member, open
    from multidiff.sdist_building.builder import sdist
    from multidiff.sdist_building.results import SdistSummary, SdistWheel
    from multidiff.verification.results import Verification, VerificationError, VerifiedLibrary
    from multidiff.verification.verifier import verify
else:
    __getattr__ = create_lazy_getattr(
        __name__,
        {
            **dict.fromkeys(["Summary", "encode"], ".encoding.encoder"),
            **dict.fromkeys(["Inspection", "inspect"], ".inspection"),
            **dict.fromkeys(["Outcome", "Packed", "Staying"], ".packing.outcomes"),
            "merge": ".encoding.merging.merger",
            "pack": ".packing.packer",
            "sdist": ".sdist_building.builder",
            **dict.fromkeys(["SdistSummary", "SdistWheel"], ".sdist_building.results"),
            "thin": ".packing.thinner",
            "unpack": ".packing.unpacker",
            "verify": ".verification.verifier",
            **dict.fromkeys(["Verification", "VerificationError", "VerifiedLibrary"], ".verification.results"),
            **dict.fromkeys(["Archive", "Base", "Extracted", "Gap", "Gaps", "Member", "open"], ".runtime"),
        },
    )

__all__ = [
    "Archive",
    "Base",
    "DamagedArchiveError",
    "Extracted",
    "Gap",
    "Gaps",
    "InputError",
    "Inspection",
    "Member",
    "MultidiffError",
    "NewerArchiveError",
    "NotAnArchiveError",
    "Outcome",
    "OutputError",
    "Packed",
    "SdistSummary",
    "SdistWheel",
    "SelectionError",
    "Staying",
    "Summary",
    "Verification",
    "VerificationError",
    "VerifiedLibrary",
    "WrongBaseError",
    "__version__",
    "encode",
    "inspect",
    "merge",
    "open",
    "pack",
    "sdist",
    "thin",
    "unpack",
    "verify",
]
