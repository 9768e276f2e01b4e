"""A set of GPUs, by their names in the manifest: `sm_90`, `gfx90a` or `gfx90a:sramecc+:xnack-`."""

from typing import Annotated

from multidiff.core.language import U8, Bytes, Struct, Table, helper, kernel
from multidiff.core.language.primitives import address_of, copy, fill, local, local_span, span_at
from multidiff.core.loader.manifest.layout import GPU_NAME_SIZE
from multidiff.core.support.text import (
    Chars,
    Text,
    append_number,
    append_text,
    concatenate_text,
    get_text_bytes,
    is_byte_in,
    is_text_equal,
    split_text,
    starts_with,
    to_lower_case,
)
from multidiff.core.system.portable import read_c_string

ARCH_VARIABLE = "MULTIDIFF_ARCH"
_SEPARATORS = ",; \t\r\n\"'"
_MAX_GPU_COUNT = 32


class GpuSet(Struct):
    count: int
    names: Annotated[Table[U8], _MAX_GPU_COUNT, GPU_NAME_SIZE]
    fallback_reason: Bytes
    """If not empty, a constant that says why the code of every GPU is selected."""
    is_eager: bool
    """The runtime loads every container at once, or does not tell the hook which one it loads."""


@helper
def get_gpu_name(gpus: GpuSet, index: int) -> Bytes:
    return read_c_string(address_of(gpus.names[index]))


@helper
def select_every_gpu(gpus: GpuSet, reason: Chars) -> None:
    if not gpus.fallback_reason:
        gpus.fallback_reason = span_at(U8, address_of(reason), len(reason))


@kernel
def add_gpu(gpus: GpuSet, name: Bytes) -> None:
    for index in range(gpus.count):
        if is_text_equal(get_gpu_name(gpus, index), name):
            return
    if gpus.count == _MAX_GPU_COUNT or len(name) >= GPU_NAME_SIZE:
        select_every_gpu(gpus, "there are too many GPUs, or a name is too long")
        return
    fill(gpus.names[gpus.count], 0)
    copy(name, gpus.names[gpus.count])
    gpus.count += 1


@kernel
def add_nvidia_gpu(gpus: GpuSet, major: int, minor: int) -> None:
    """An invalid compute capability becomes `sm_0`, which no manifest lists."""
    name = local(Text)
    append_text(name, "sm_")
    append_number(name, 10 * major + minor if 0 <= minor < 10 and major > 0 else 0)
    add_gpu(gpus, get_text_bytes(name))


@kernel
def parse_arch_variable(value: Bytes, gpus: GpuSet) -> bool:
    """Add the GPUs that `value` of MULTIDIFF_ARCH names. Returns whether the machine's GPUs are to be added too."""
    uses_present_gpus, is_empty, rest = False, True, value
    while rest:
        word, rest = split_text(rest, _SEPARATORS)
        name = _normalize_name(word, local_span(U8, GPU_NAME_SIZE))
        if is_text_equal(name, "native"):
            uses_present_gpus = True
        elif is_text_equal(name, "all"):
            select_every_gpu(gpus, "MULTIDIFF_ARCH is `all`")
        elif starts_with(name, "gfx"):
            add_gpu(gpus, name)
        elif word:
            _add_capability(gpus, name)
        is_empty &= not word
    return (uses_present_gpus or is_empty) and not gpus.fallback_reason


@helper
def _normalize_name(word: Bytes, buffer: Bytes) -> Bytes:
    size = 0
    for byte in word:
        if byte != ord(".") and size < len(buffer):
            buffer[size] = to_lower_case(byte)
            size += 1
    return buffer[:size]


@helper
def _add_capability(gpus: GpuSet, name: Bytes) -> None:
    """`9.0`, `sm90` and `sm_90a` are all `sm_90`."""
    if starts_with(name, "sm") and len(name) > 2:
        name = name[3 if is_byte_in(name[2], "_-") else 2 :]
    if name and is_byte_in(name[len(name) - 1], "af"):
        name = name[: len(name) - 1]
    add_gpu(gpus, concatenate_text(local(Text), "sm_", name))


@kernel
def describe_gpus(gpus: GpuSet, line: Text) -> None:
    if gpus.fallback_reason:
        append_text(line, "every GPU, since ")
        append_text(line, gpus.fallback_reason)
        return
    for index in range(gpus.count):
        append_text(line, ", " if index else "")
        append_text(line, get_gpu_name(gpus, index))
