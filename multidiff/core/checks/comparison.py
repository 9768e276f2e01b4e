"""The single comparison of checksums and digests, which the fuzzer replaces at link time to bypass them."""

from multidiff.core.language import kernel


@kernel
def checksums_match(actual: int, expected: int) -> bool:
    return actual == expected
