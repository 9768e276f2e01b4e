"""The result of `sdist`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class SdistWheel:
    name: str
    size: int
    installed_size: int
    is_exact: bool
    """`unpack` gives the wheel back byte for byte. Otherwise it has the same files, compressed differently."""
    is_installable: bool
    """The backend runs on an interpreter that the wheel is for. Otherwise the wheel must be uploaded too."""
    recompression_cpu_seconds: float
    """The estimated part of an installation that reproduces zstd's level 19, which packing the wheel would save."""


@dataclass(frozen=True)
class SdistSummary:
    path: Path
    size: int
    wheels: tuple[SdistWheel, ...]
    machines: tuple[str, ...]
    """Those of `x86_64`, `aarch64` and `win_amd64` on which the sdist can be installed."""
    dynamic_fields: tuple[str, ...]
    """The metadata fields that differ between the wheels."""
    rebuilt_wheel: SdistWheel
    """The wheel that is expected to be the slowest to install. It was rebuilt as an installer would."""
    rebuild_cpu_seconds: float
    """The CPU time that this took."""

    @property
    def input_size(self) -> int:
        return sum(wheel.size for wheel in self.wheels)
