"""Tests which code of one family each device keeps."""

import pytest

from multidiff.runtime.targets.compatibility import Code, rank_compatible_code
from multidiff.runtime.targets.devices import list_known_devices, select_kept_entries
from multidiff.runtime.targets.request import parse_request


@pytest.mark.parametrize(
    ("offered", "request_text", "expected"),
    [
        ("gfx900 gfx906 gfx908", "gfx900;gfx906", "gfx900 gfx906"),
        ("gfx900 gfx906 gfx908", " GFX900, gfx908 ", "gfx900 gfx908"),
        ("gfx90a:xnack+ gfx90a:xnack- gfx908", "gfx90a", "gfx90a:xnack+ gfx90a:xnack-"),
        ("gfx90a gfx90a:xnack+ gfx90a:xnack-", "gfx90a", "gfx90a gfx90a:xnack+ gfx90a:xnack-"),
        ("gfx90a gfx90a:xnack+ gfx90a:xnack-", "gfx90a:sramecc+:xnack-", "gfx90a:xnack-"),
        ("gfx90a gfx90a:xnack+", "gfx90a:xnack-:sramecc+", "gfx90a"),
        ("gfx90a:xnack+", "gfx90a:xnack-", ""),
        ("gfx942 gfx9-4-generic", "amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-", "gfx942"),
        ("gfx942 gfx9-4-generic amdgcnspirv", "gfx950", "gfx9-4-generic amdgcnspirv"),
        ("gfx942 gfx9-4-generic amdgcnspirv", "gfx942", "gfx942"),
        ("gfx942 gfx950 gfx9-4-generic", "amdgpu9.50", "gfx950"),
        ("gfx90a:xnack+ gfx90a:xnack- gfx1100", "AMDGPU9.0a:xnack-;amdgpu11.00", "gfx90a:xnack- gfx1100"),
        ("gfx942 gfx9-4-generic gfx9-generic", "amdgpu9.4-amd-amdhsa amdgpu9", "gfx9-4-generic gfx9-generic"),
        ("gfx942 gfx950", "amdgpu9.4-amd-amdhsa--gfx950", "gfx950"),
        ("gfx906:xnack- gfx9-generic", "gfx906", "gfx906:xnack- gfx9-generic"),
        ("gfx9-generic gfx1100", "gfx90a gfx1101", ""),
        ("sm_80 sm_86 sm_90 compute_80", "8.9", "sm_86"),
        ("sm_80 sm_86 sm_90 compute_80", "89-real;80", "sm_80 sm_86"),
        ("sm_86 sm_90 compute_75 compute_80 compute_90", "SM_80", "compute_80"),
        ("sm_100 compute_80 compute_90", "12.0", "compute_90"),
        ("sm_120 sm_90 compute_120", "12.0+PTX", "sm_120 compute_120"),
        ("sm_80 compute_80", "80-virtual", "compute_80"),
        ("sm_80 compute_80 compute_86", "8.9", "sm_80 compute_86"),
        ("sm_90 sm_90a", "9.0", "sm_90 sm_90a"),
        ("sm_90 sm_90a", "9.0a", "sm_90 sm_90a"),
        ("sm_90", "sm90a", "sm_90"),
        ("sm_120a sm_121a compute_90", "12.0", "sm_120a"),
        ("sm_100a compute_100a compute_100f", "10.3", "compute_100f"),
        ("sm_100f compute_100f compute_90a", "sm_110 sm_120", ""),
        ("sm_100f sm_100a", "sm_103", "sm_100f"),
        ("sm_90 compute_90 compute_90a", "sm_90", "sm_90 compute_90a"),
        ("sm_90a compute_90 compute_90a", "sm_90", "sm_90a"),
        ("sm_100 sm_100f sm_103", "10.3", "sm_100f sm_103"),
        ("compute_90 compute_100 compute_100f", "10.3", "compute_100 compute_100f"),
        ("sm_100 sm_101", "10.3", "sm_100 sm_101"),
        ("sm_80 sm_87 sm_88", "8.9", "sm_80 sm_88"),
        ("sm_87 sm_89", "8.9", "sm_89"),
        ("compute_80 compute_87", "8.9", "compute_80 compute_87"),
        ("compute_101f", "10.3", ""),
        ("sm_75 sm_80 sm_86 compute_80", "8.7", "sm_86 compute_80"),
        ("sm_80 sm_87 compute_80", "8.7", "sm_87 compute_80"),
        ("sm_100 sm_101 compute_90", "11.0", "sm_101 compute_90"),
        ("gfx12-generic gfx11-generic amdgcnspirv", "gfx1202", "gfx12-generic amdgcnspirv"),
        ("gfx1250 gfx1250-strict gfx1251", "gfx1250", "gfx1250 gfx1250-strict"),
        ("x64 sse42 ivybridge piledriver haswell alderlake skylakex", "x86-64-v3", "haswell"),
        ("haswell skylakex cascadelake icelake", "x86-64-v4", "skylakex"),
        ("haswell broadwell skylake x86-64-v3", "haswell", "haswell"),
        ("haswell broadwell x86-64-v3", "zen2", "broadwell"),
        ("alderlake icelake cooperlake zen4 sapphirerapids", "znver5", "zen4"),
        ("haswell icelake cooperlake zen4", "sapphirerapids", "icelake cooperlake"),
        ("haswell zen3", "alderlake", "haswell"),
        ("sse41 sse42 avx", "nehalem", "sse42"),
        ("x86_64 avx2 avx512 avx512_spr", "icelake", "avx512"),
        ("x86 x86_64 aarch64", "haswell", "x86 x86_64"),
        ("armv8.0_1 armv8.2_1 armv8.2_2 armv8.2_3 armv8.6_1 armv9.2_1", "neoverse-n1", "armv8.2_2"),
        ("neon sve sve2 avx2", "neoverse_v1", "sve"),
        ("sm_80 sm_90 lto_80 lto_90", "sm_90", "sm_90 lto_90"),
        ("x86-64-v2 x86-64-v3 x86-64-v4", "zen3", "x86-64-v3"),
        ("x64 sse42 haswell skylakex piledriver", "znver3", "haswell"),
        ("x64 sse42 haswell", "nehalem", "sse42"),
        ("avx2 avx512 generic", "core2", "generic"),
        ("x86_64 aarch64", "neoverse_v2", "aarch64"),
        ("avx2 avx512", "x86-64-v2", ""),
    ],
)
def test_device_keeps_expected_code(offered, request_text, expected):
    codes = frozenset(map(Code, offered.split()))
    terms = parse_request(request_text, offered.split()).terms
    assert {code.target for term in terms for code in rank_compatible_code(term.device, codes)} == set(expected.split())


def test_kept_entries_are_precomputed_for_known_gpus():
    assert {"sm_50", "sm_87", "sm_121", "gfx803", "gfx90a", "gfx1201"} <= set(list_known_devices())
    assert not any("generic" in name for name in list_known_devices())
    entries = [("sm_80", "cubin"), (None, "o"), ("sm_90a", "cubin"), ("compute_90", "ptx"), ("sm_100", "bin")]
    kept_by_device = {device: select_kept_entries(entries, device) for device in ("sm_89", "9.0", "sm_120", "gfx90a")}
    assert kept_by_device == {"sm_89": [0, 1, 4], "9.0": [1, 2, 4], "sm_120": [1, 3, 4], "gfx90a": [1, 4]}
