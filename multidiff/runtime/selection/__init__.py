"""Selects an archive's members by name and by requested target."""

from .gaps import Gap, Gaps
from .selector import Selection, Selector

__all__ = ["Gap", "Gaps", "Selection", "Selector"]
