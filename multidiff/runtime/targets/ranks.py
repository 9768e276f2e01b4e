"""Defines the rank that orders compatible code for a device."""

from typing import TypeAlias

Rank: TypeAlias = tuple[int, int, int]
"""A lower rank is preferred. The first element is one of the tiers below."""

EXACT_NAME, BINARY, GENERIC, JIT_COMPILED, LINK_TIME, ANY_PROCESSOR, UNCERTAIN = range(7)
"""`UNCERTAIN` code is kept because the device might load it, but it never satisfies a request."""

UNCERTAIN_RANK: Rank = (UNCERTAIN, 0, 0)
