"""Parses sizes with decimal and binary unit suffixes."""

from multidiff.core.language import Bytes, helper, runtime_kernel
from multidiff.core.support.text import parse_leading_number, starts_with, to_lower_case

NO_SIZE = -1
_PREFIXES = b"kmgt"
_MAX_SIZE = 1 << 62


@runtime_kernel
def parse_size(text: Bytes) -> int:
    """Return the bytes that `text` denotes, such as `4096`, `1.5G`, `.5 MB` or `2GiB`, or NO_SIZE if it is invalid."""
    integer_part, remaining = parse_leading_number(_skip_spaces(text))
    fraction = remaining[:0]
    if starts_with(remaining, "."):
        after_fraction = parse_leading_number(remaining[1:])[1]
        fraction, remaining = remaining[1 : len(remaining) - len(after_fraction)], after_fraction
    remaining, unit = _skip_spaces(remaining), 1
    for power in range(len(_PREFIXES)):
        if unit == 1 and _starts_with_letter(remaining, _PREFIXES[power]):
            is_binary = _starts_with_letter(remaining[1:], ord("i"))
            remaining = remaining[2 if is_binary else 1 :]
            for _ in range(power + 1):
                unit *= 1024 if is_binary else 1000
    if (integer_part < 0 and not fraction) or _skip_spaces(
        remaining[1 if _starts_with_letter(remaining, ord("b")) else 0 :]
    ):
        return NO_SIZE
    fraction_bytes = 0
    for index in range(len(fraction) - 1, -1, -1):
        fraction_bytes = (fraction_bytes + (fraction[index] - ord("0")) * unit) // 10
    return min(max(integer_part, 0), _MAX_SIZE // unit) * unit + fraction_bytes


@helper
def _starts_with_letter(text: Bytes, letter: int) -> bool:
    return len(text) > 0 and to_lower_case(text[0]) == letter


@helper
def _skip_spaces(text: Bytes) -> Bytes:
    while text and text[0] <= ord(" "):
        text = text[1:]
    return text
