"""Reports the requested targets for which the original files had no code."""

from typing import NamedTuple

from ..errors import escape_text, format_names


class Gap(NamedTuple):
    """A container, or a family of files, that has no code for some of the requested devices."""

    file: str
    """The file that holds the container, or the first file of the family."""
    container: int | None
    """The container's index in `file`. None for a family of files."""
    lacks: tuple[str, ...]
    has: tuple[str, ...]

    @property
    def location(self) -> str:
        return escape_text(self.file if self.container is None else f"container {self.container} of {self.file}")

    def __str__(self) -> str:
        return f"{self.location}: no code for {format_names(self.lacks)}; it has {format_names(self.has)}"


class Gaps(NamedTuple):
    """The missing targets of a request. It is false if there are none, and no warnings."""

    families: tuple[Gap, ...] = ()
    emptied: tuple[str, ...] = ()
    """The files that are written with no device code left."""
    unserved: tuple[str, ...] = ()
    """The devices that no selected code matches."""
    remarks: tuple[str, ...] = ()
    """Warnings from the device detection for `native`."""

    def __bool__(self) -> bool:
        return any(self)

    def summary(self) -> str:
        """Return one line that describes every field except `emptied`, or an empty string."""
        parts = list(self.remarks)
        if self.unserved:
            parts.append(f"nothing has code for {format_names(self.unserved)}")
        if self.families:
            containers = sum(gap.container is not None for gap in self.families)
            counts = {
                ("container", "containers"): containers,
                ("family of files", "families of files"): len(self.families) - containers,
            }
            subject = " and ".join(f"{n} {nouns[n > 1]}" for nouns, n in counts.items() if n)
            subject = self.families[0].location if len(self.families) == 1 else subject
            devices = dict.fromkeys(device for gap in self.families for device in gap.lacks)
            parts.append(f"{subject} never had code for {' or '.join(map(escape_text, devices))}")
        return "; ".join(parts)
