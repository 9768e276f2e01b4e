"""Detects the host CPU and its feature flags."""

import ctypes
import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import kernels, system
from . import cpu

_EAX, _EBX, _ECX, _EDX = range(4)
_LEAF_1, _LEAF_7, _LEAF_80000001, _LEAF_7_1 = 0, 1, 2, 6
"""glibc's indices of the CPUID leaves."""
_LEAVES = {_LEAF_1: (1, 0), _LEAF_7: (7, 0), _LEAF_80000001: (0x80000001, 0), _LEAF_7_1: (7, 1)}
_FLAG_PREFIXES_BY_XCR0_MASK = {0x6: ("avx", "fma", "f16c", "vaes", "xop"), 0xE6: ("avx512",), 0x60000: ("amx",)}
"""Prefixes of the flags that need each mask of XCR0 bits."""
_CPUID_BITS = {
    (_LEAF_1, _ECX): "pni:0 pclmulqdq:1 ssse3:9 fma:12 cx16:13 sse4_1:19 sse4_2:20 movbe:22 popcnt:23 aes:25 avx:28 "
    "f16c:29",
    (_LEAF_1, _EDX): "cmov:15 mmx:23 sse:25 sse2:26",
    (_LEAF_7, _EBX): "bmi1:3 avx2:5 bmi2:8 avx512f:16 avx512dq:17 adx:19 avx512ifma:21 clflushopt:23 clwb:24 "
    "avx512er:27 avx512cd:28 avx512bw:30 avx512vl:31",
    (_LEAF_7, _ECX): "avx512vbmi:1 avx512_vbmi2:6 gfni:8 vaes:9 avx512_vnni:11 avx512_bitalg:12 avx512_vpopcntdq:14",
    (_LEAF_7, _EDX): "avx512_vp2intersect:8 avx512_fp16:23 amx_tile:24",
    (_LEAF_80000001, _ECX): "lahf_lm:0 abm:5 sse4a:6 xop:11 fma4:16 tbm:21",
    (_LEAF_80000001, _EDX): "rdtscp:27",
    (_LEAF_7_1, _EAX): "avx_vnni:4 avx512_bf16:5 amx_fp16:21 avx_ifma:23",
    (_LEAF_7_1, _EDX): "avx_vnni_int8:4 avx_vnni_int16:10",
}
_LEVELS = ("x86-64-v4", "x86-64-v3", "x86-64-v2")
_32_BIT_MACHINES = {"x86_64": "x86", "aarch64": "arm"}


class _Leaf(ctypes.Structure):
    _fields_ = (("present", ctypes.c_uint32 * 4), ("active", ctypes.c_uint32 * 4))


class HostCpu(NamedTuple):
    name: str
    machine: str
    flags: frozenset[str]


def detect_cpu() -> HostCpu:
    """Identify the CPU by its flags and not by its model name, because a hypervisor may mask any flag."""
    reported = system.get_machine()
    machine = cpu.get_cpu(reported).machine if cpu.get_canonical_name(reported) else reported
    if sys.maxsize < 2**32:
        machine = _32_BIT_MACHINES.get(machine, machine)
    flags = _read_cpuid_flags() if system.IS_WINDOWS else _read_glibc_flags() or _read_kernel_flags()
    levels = [level for level in _LEVELS if machine == "x86_64" and cpu.get_cpu(level).emitted <= flags]
    return HostCpu(levels[0] if levels else machine, machine, flags)


def _read_glibc_flags() -> frozenset[str]:
    """Return the flags that the dynamic loader uses (x86, glibc 2.33+). They honour GLIBC_TUNABLES and emulators."""
    get_leaf = getattr(ctypes.CDLL(None), "__x86_get_cpuid_feature_leaf", None)
    if not get_leaf:
        return frozenset()
    get_leaf.restype = ctypes.POINTER(_Leaf)
    return _decode_cpuid_flags(lambda leaf: get_leaf(leaf).contents.active)


def _decode_cpuid_flags(read_registers: Callable[[int], Sequence[int]]) -> frozenset[str]:
    flags = set()
    for (leaf, register), bits in _CPUID_BITS.items():
        active = read_registers(leaf)[register]
        flags |= {name for name, bit in (pair.split(":") for pair in bits.split()) if active >> int(bit) & 1}
    return frozenset(flags)


def _read_cpuid_flags() -> frozenset[str]:
    """Return the CPUID flags, except those whose registers the operating system does not save."""
    flags, xcr0 = (
        _decode_cpuid_flags(lambda leaf: kernels.query_cpuid(*_LEAVES[leaf])),
        kernels.read_xcr0(),
    )
    unusable_prefixes = tuple(
        start for needed, starts in _FLAG_PREFIXES_BY_XCR0_MASK.items() if xcr0 & needed != needed for start in starts
    )
    return frozenset(flag for flag in flags if not flag.startswith(unusable_prefixes))


def _read_kernel_flags() -> frozenset[str]:
    try:
        with open("/proc/cpuinfo", errors="replace") as file:
            return parse_cpuinfo(file.read(1 << 16))
    except OSError:
        return frozenset()


def parse_cpuinfo(text: str) -> frozenset[str]:
    if power := re.search(r"^cpu\s*: POWER(\d\d?)", text, re.MULTILINE):
        return frozenset(f"power{generation}" for generation in range(int(power[1]) + 1))
    flags_line = re.search(r"^(?:flags|features)\s*:(.*)", text, re.MULTILINE | re.IGNORECASE)
    return frozenset(flags_line[1].split() if flags_line else ())
