"""Queries an initialized CUDA driver for its GPUs. None of these calls initializes the driver."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, I64, U8, Bytes, Span, Words, external, helper, kernel
from multidiff.core.language.primitives import address_of, call_at, local_span
from multidiff.core.loader.gpus import GpuSet, add_nvidia_gpu, select_every_gpu
from multidiff.core.support.text import Chars, find_substring
from multidiff.core.system.portable import read_c_string
from multidiff.core.system.process import is_variable_enabled

JIT_IS_FORCED = "CUDA_FORCE_PTX_JIT or CUDA_FORCE_JIT is set"
_MAJOR, _MINOR = 75, 76
_EAGER = 1
_NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE = 3, 34, 100
_FIRST_WITH_GET_ADDRESS, _FIRST_WITH_LOADING_MODE = 11030, 11070
_MAX_NAME_SIZE = 256


@external("cuGetProcAddress")
def get_proc_address(name: int, function: Words, version: I32, flags: int, status: int) -> I32:
    """The first version of this function has no `status` parameter, and ignores the extra argument."""


@external("cuDeviceGetCount")
def _get_integer(index: Span[I32]) -> I32: ...


@external("cuDeviceGet")
def _get_device(device: Span[I32], ordinal: I32) -> I32: ...


@external("cuDeviceGetAttribute")
def _get_attribute(value: Span[I32], attribute: I32, device: I32) -> I32: ...


@external("cuDeviceGetName")
def _get_name(name: Bytes, size: I32, device: I32) -> I32: ...


@helper
def _find_function(get_address: int, name: Chars, version: int) -> int:
    function = local_span(I64, 1)
    return (
        0
        if not get_address or call_at(get_address, get_proc_address, address_of(name), function, version, 0, 0)
        else function[0]
    )


@helper
def is_jit_forced() -> bool:
    return is_variable_enabled("CUDA_FORCE_PTX_JIT") or is_variable_enabled("CUDA_FORCE_JIT")


@kernel
def query_gpus(get_address: int, gpus: GpuSet) -> bool:
    """Return whether the driver may be initialized. `get_address` is its `cuGetProcAddress`.

    If any query fails, `gpus` selects every GPU.
    """
    count, mode = local_span(I32, 1), local_span(I32, 1)
    get_count = _find_function(get_address, "cuDeviceGetCount", _FIRST_WITH_GET_ADDRESS)
    error = call_at(get_count, _get_integer, count) if get_count else 0
    if error or count[0] <= 0:
        select_every_gpu(gpus, "the CUDA driver does not name its GPUs")
        return error not in (_NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE)
    for ordinal in range(count[0]):
        if not _add_device(get_address, ordinal, gpus):
            select_every_gpu(gpus, "the CUDA driver does not describe a GPU")
    if is_jit_forced():
        select_every_gpu(gpus, JIT_IS_FORCED)
    get_mode = _find_function(get_address, "cuModuleGetLoadingMode", _FIRST_WITH_LOADING_MODE)
    gpus.is_eager = get_mode != 0 and not call_at(get_mode, _get_integer, mode) and mode[0] == _EAGER
    return True


@helper
def _add_device(get_address: int, ordinal: int, gpus: GpuSet) -> bool:
    get_device = _find_function(get_address, "cuDeviceGet", _FIRST_WITH_GET_ADDRESS)
    get_attribute = _find_function(get_address, "cuDeviceGetAttribute", _FIRST_WITH_GET_ADDRESS)
    get_name = _find_function(get_address, "cuDeviceGetName", _FIRST_WITH_GET_ADDRESS)
    device, major, minor = local_span(I32, 1), local_span(I32, 1), local_span(I32, 1)
    name = local_span(U8, _MAX_NAME_SIZE)
    if not (get_device and get_attribute and get_name) or call_at(get_device, _get_device, device, ordinal):
        return False
    if call_at(get_name, _get_name, name, len(name) - 1, device[0]):
        return False
    if find_substring(read_c_string(address_of(name)), "[ZLUDA]") >= 0:
        select_every_gpu(gpus, "ZLUDA runs PTX for any GPU")
    error = call_at(get_attribute, _get_attribute, major, _MAJOR, device[0])
    error = error or call_at(get_attribute, _get_attribute, minor, _MINOR, device[0])
    add_nvidia_gpu(gpus, major[0], minor[0])
    return not error
