"""Adler-32. The loader calls it before libc is resolved, so it must use no library call, global or table."""

from multidiff.core.language import Bytes, kernel

_MODULUS, _REDUCTION_INTERVAL = 65521, 1 << 20


@kernel
def adler32(data: Bytes) -> int:
    low, high = 1, 0
    for start in range(0, len(data), _REDUCTION_INTERVAL):
        for byte in data[start : min(start + _REDUCTION_INTERVAL, len(data))]:
            low += byte
            high += low
        low, high = low % _MODULUS, high % _MODULUS
    return (high << 16) | low
