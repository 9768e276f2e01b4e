"""Determines the version of a cudart that is linked statically."""

import re
from collections.abc import Iterator, Sequence

from multidiff.core.loader.hooks.cuda import FIRST_LAZY_VERSION, MAX_VERSION, MIN_VERSION
from multidiff.runtime.containers.compression import extract_slot_code
from multidiff.runtime.containers.model import Container
from multidiff.runtime.errors import Malformed
from multidiff.runtime.formats import elf

_CUDART_STRINGS = (b"cudaErrorCudartUnloading\0", b"libcuda.so.1\0", b"cuGetProcAddress\0")
_LAZY_LOADING_STRINGS = (b"cuLibraryLoadData\0", b"cuGetProcAddress_v2\0")
_TOOLKIT_VERSION = re.compile(rb"Cuda compilation tools, release (\d+)\.")
_PTX_VERSION = re.compile(rb"\.version (\d+)\.")
_TOOLKIT_MINUS_PTX_VERSION = 4


def find_static_cudart_version(image: elf.Elf, fatbins: Sequence[Container]) -> int:
    """Return the major version as far as the loader distinguishes versions, or 0 if cudart's strings are missing.

    cudart does not state its version. NVIDIA supports it only with code from a toolkit of the same major version.
    """

    def has_strings(strings: Sequence[bytes]) -> bool:
        sections = [image.read_section(section) for section in image.find_sections(".rodata")]
        return all(any(re.search(re.escape(string), data) for data in sections) for string in strings)

    if not has_strings(_CUDART_STRINGS):
        return 0
    smallest = sorted((fatbin for fatbin in fatbins if fatbin.entries), key=lambda fatbin: fatbin.size)[:1]
    toolkit = max((version for fatbin in smallest for version in _find_toolkit_versions(image, fatbin)), default=0)
    if toolkit > MAX_VERSION:
        return toolkit
    return max(toolkit, FIRST_LAZY_VERSION) if has_strings(_LAZY_LOADING_STRINGS) else MIN_VERSION


def _find_toolkit_versions(image: elf.Elf, fatbin: Container) -> Iterator[int]:
    """A cubin names its toolkit from CUDA 13 on."""
    for slot in fatbin.slots:
        try:
            codes = extract_slot_code(slot, fatbin.read_slot(slot, image.data))
        except Malformed:
            continue
        for code in codes:
            if match := _TOOLKIT_VERSION.search(code):
                yield int(match[1])
            elif match := _PTX_VERSION.search(code[:256]):
                yield int(match[1]) + _TOOLKIT_MINUS_PTX_VERSION
