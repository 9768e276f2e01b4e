"""Builds inputs that need every predictor, so that their golden archives freeze all predictors."""

import subprocess
import tempfile
from pathlib import Path

import lz4.block
import zstandard

from multidiff.core.support.arena import ScopedArena
from multidiff.core.vendor.compressing import compress_payload
from multidiff.runtime.containers.model import Predictor
from tests import builders
from tests.builders import FIXTURES, LZ4, SAMPLE, ZSTD

# The core's parsers would find different long-distance matches than these producers do.
_LONG_DISTANCE_PREDICTORS = {Predictor.ZSTD_3_DISTANT, Predictor.OLDER_ZSTD_3_DISTANT}


def run_bundler(run, directory, code_objects):
    """Return the path of a compressed bundle that LLVM's bundler writes with the system's libzstd."""
    payloads = {"host-x86_64-unknown-linux-gnu-": b""} | {
        builders.format_hip_id(gpu): code for gpu, code in code_objects.items()
    }
    builders.write_tree(directory, payloads)
    options = ["--type=o", "--compress", f"--targets={','.join(payloads)}", f"--output={directory / 'k.hipfb'}"]
    run("clang-offload-bundler-22", *options, *(f"--input={directory / name}" for name in payloads))
    return directory / "k.hipfb"


def _build_entry(content, stored, flags=ZSTD):
    return builders.build_fatbin_entry(80, content, flags=flags, stored=stored)


def _compress_with_predictors(content):
    """Yield an entry per predictor. The core's parsers substitute for library versions that cannot be installed
    together.
    """
    for predictor in sorted(set(Predictor) - _LONG_DISTANCE_PREDICTORS):
        buffer = bytearray(2 * len(content))
        with ScopedArena() as scratch:
            stored = bytes(buffer[: compress_payload(predictor, content, buffer, scratch)])
        yield _build_entry(content, stored, LZ4 if "LZ4" in predictor.name else ZSTD)


def _compress_with_libzstd(content, *levels, **options):
    return [_build_entry(content, zstandard.ZstdCompressor(level, **options).compress(content)) for level in levels]


def build_small_inputs():
    code = (SAMPLE / "nvidia/kernels-sm_80.cubin").read_bytes()[-12000:]
    bundle = builders.build_hip_bundle({"gfx90a": code[:5000], "gfx1100": code[3000:9000]}, alignment=8)
    other_entries = [
        *_compress_with_libzstd(code, 3, 5, 18, 19),
        *_compress_with_libzstd(code, 5, write_checksum=True, write_content_size=False),
        _build_entry(code, zstandard.compress(code, 5) + b"tail"),
        _build_entry(code, lz4.block.compress(code, "high_compression", compression=3, store_size=False), LZ4),
    ]
    return {
        "predicted.fatbin": builders.build_fatbin(*_compress_with_predictors(code)),
        "others.fatbin": builders.build_fatbin(*other_entries),
        "v1.hipfb": builders.build_compressed_bundle(bundle, version=1),
        "v3.hipfb": builders.build_compressed_bundle(bundle, level=19),
        "k.kpack": builders.build_kpack({("a", "gfx90a"): code[:5000], ("a", "gfx1100"): code[3000:9000]}),
        "universal": builders.build_universal({0x01000007: code[:100], 0x0100000C: code[:200]}),
    }


def build_large_inputs():
    """Return content of each size class, and frames with split blocks and with RLE blocks."""
    code = b"".join(path.read_bytes() for path in sorted(SAMPLE.glob("nvidia/*")))
    entries = [entry for size in (60_000, 140_000, 300_000) for entry in _compress_with_predictors(code[:size])]
    entries += _compress_with_libzstd(code[:300_000], 5, 19) + _compress_with_libzstd(
        code[:9000] + bytes(300_000) + code[:9000], 3, 5, 19
    )
    distant = zstandard.ZstdCompressionParameters(compression_level=3, enable_ldm=True, write_content_size=True)
    entries += _compress_with_libzstd(code[:300_000], 3, compression_params=distant)
    # Debian 12 has libzstd 1.5.4, which belongs to the middle generation of parsers.
    with tempfile.TemporaryDirectory() as directory:
        code_objects = {"gfx90a": code[:140_000], "gfx942": code[:60_000]}
        bundle = run_bundler(
            lambda *command: subprocess.check_call(command), Path(directory), code_objects
        ).read_bytes()
    nvcc_fatbins = {name: (FIXTURES / "containers" / name).read_bytes() for name in ("size.fatbin", "speed.fatbin")}
    return {"predicted.fatbin": builders.build_fatbin(*entries), "k.hipfb": bundle} | nvcc_fatbins
