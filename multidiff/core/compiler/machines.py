"""The compilation targets of the core."""

from typing import NamedTuple

OLDEST_GLIBC = "2.17"


class Machine(NamedTuple):
    processor: str
    """The architecture, as `is_machine` names it."""
    baseline: str
    """LLVM's name for the oldest supported CPU of that architecture."""
    is_windows: bool = False

    @property
    def triple(self) -> str:
        return f"{self.processor}-{'w64-windows' if self.is_windows else 'unknown-linux'}-gnu"


MACHINES = {
    "x86_64": Machine("x86_64", "x86-64"),
    "aarch64": Machine("aarch64", "generic"),
    "win_amd64": Machine("x86_64", "x86-64", is_windows=True),
}
