"""The reading side of multidiff. It needs only the standard library and the core, and works under any name.

with multidiff_runtime.open("k.mdiff") as archive:
    code = archive.read(arch="gfx90a")
"""

from typing import TYPE_CHECKING

from .base_reference import Base
from .errors import (
    DamagedArchiveError,
    InputError,
    MultidiffError,
    NewerArchiveError,
    NotAnArchiveError,
    OutputError,
    SelectionError,
    WrongBaseError,
)
from .lazy import create_lazy_getattr
from .version import __version__

# These are imported on first use, because the core's build imports `schema` before the core exists.
if TYPE_CHECKING:
    from .archive import Archive, open
    from .catalog import Member
    from .files.destination import Extracted
    from .selection import Gap, Gaps
else:
    __getattr__ = create_lazy_getattr(
        __name__,
        {
            **dict.fromkeys(["Archive", "open"], ".archive"),
            **dict.fromkeys(["Gap", "Gaps"], ".selection"),
            "Member": ".catalog",
            "Extracted": ".files.destination",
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
    "Member",
    "MultidiffError",
    "NewerArchiveError",
    "NotAnArchiveError",
    "OutputError",
    "SelectionError",
    "WrongBaseError",
    "__version__",
    "open",
]
