"""Detection of CPU features at run time."""

from multidiff.core.language import Global, Struct, helper, kernel, runtime_kernel
from multidiff.core.language.primitives import assembly, is_machine
from multidiff.core.system import libc

X86_64_V3, X86_SHA, X86_CARRYLESS, ARM_SHA2, ARM_CRC32, _IS_DETECTED = (1 << bit for bit in range(6))

# Leaf 1: SSE3, SSSE3, FMA, SSE4.1, SSE4.2, MOVBE, POPCNT, OSXSAVE, AVX and F16C. Leaf 7: BMI1, AVX2 and BMI2.
_V3_IN_LEAF_1, _V3_IN_LEAF_7 = sum(1 << bit for bit in (0, 9, 12, 19, 20, 22, 23, 27, 28, 29)), 0x128
_CARRYLESS_BIT, _SSE41_BIT, _LZCNT_BIT, _SHA_BIT, _OSXSAVE_BIT = 1, 19, 5, 29, 27
_EXTENDED_LEAVES, _EXTENDED_LEAF = 0x80000000, 0x80000001
_XCR0_SSE_AND_AVX = 6
_ARM_SHA2_BIT, _ARM_CRC32_BIT = 6, 7


class _FeatureCache(Struct):
    features: int


_FEATURE_CACHE = Global(_FeatureCache)


@helper
def _execute_cpuid(leaf: int, subleaf: int = 0) -> tuple[int, int, int, int]:
    return assembly("x86_64", "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", 4, leaf, subleaf)


@runtime_kernel
def query_cpuid(leaf: int, subleaf: int) -> tuple[int, int, int, int]:
    """Return EAX, EBX, ECX and EDX of CPUID, or zeros if the processor does not support `leaf`."""
    return (
        _execute_cpuid(leaf, subleaf)
        if leaf <= _execute_cpuid(leaf & _EXTENDED_LEAVES)[0] & 0xFFFFFFFF
        else (0, 0, 0, 0)
    )


@runtime_kernel
def read_xcr0() -> int:
    """Return XCR0, the mask of register states that the operating system saves for each thread."""
    return (
        assembly("x86_64", "xgetbv", "={ax},={dx},{cx}", 2, 0)[0] if (_execute_cpuid(1)[2] >> _OSXSAVE_BIT) & 1 else 0
    )


@helper
def _detect_x86_features() -> int:
    basic, extended = _execute_cpuid(1)[2], query_cpuid(7, 0)[1]
    is_v3 = basic & _V3_IN_LEAF_1 == _V3_IN_LEAF_1 and extended & _V3_IN_LEAF_7 == _V3_IN_LEAF_7
    if is_v3:
        xcr0 = read_xcr0()
        is_v3 = xcr0 & _XCR0_SSE_AND_AVX == _XCR0_SSE_AND_AVX and bool(
            (_execute_cpuid(_EXTENDED_LEAF)[2] >> _LZCNT_BIT) & 1
        )
    extensions = X86_SHA * ((extended >> _SHA_BIT) & 1) + X86_CARRYLESS * ((basic >> _CARRYLESS_BIT) & 1)
    return X86_64_V3 * is_v3 + extensions * ((basic >> _SSE41_BIT) & 1)


@helper
def _detect_arm_features() -> int:
    flags = libc.getauxval(libc.AT_HWCAP)
    return ARM_SHA2 * ((flags >> _ARM_SHA2_BIT) & 1) + ARM_CRC32 * ((flags >> _ARM_CRC32_BIT) & 1)


@kernel
def has_cpu_feature(feature: int) -> bool:
    """X86_SHA and X86_CARRYLESS imply SSE4.1. The data race is benign, since every thread writes the same value."""
    if not _FEATURE_CACHE.features:
        _FEATURE_CACHE.features = _IS_DETECTED | (
            _detect_x86_features() if is_machine("x86_64") else _detect_arm_features()
        )
    return bool(_FEATURE_CACHE.features & feature)


@kernel
def is_x86_64_v3_supported() -> bool:
    return has_cpu_feature(X86_64_V3)
