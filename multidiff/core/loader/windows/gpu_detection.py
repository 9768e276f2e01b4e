"""Detects GPUs from the PCI devices in the registry, because no driver may be called under the loader lock."""

from multidiff.core.language import Bytes, constant, helper, kernel
from multidiff.core.language.primitives import local
from multidiff.core.loader.gpus import GpuSet, add_gpu, select_every_gpu
from multidiff.core.support.text import HEX_DIGITS, Text, find_substring, get_text_bytes, split_text, to_lower_case
from multidiff.core.system.win32 import registry
from multidiff.core.system.win32.registry import EXHAUSTED, FOUND, NO_KEY
from multidiff.core.system.windows import close_handle

NVIDIA, AMD = 0x10DE, 0x1002
_HYPER_V = 0x1414
_PCI_DEVICES_KEY = "\\Registry\\Machine\\System\\CurrentControlSet\\Enum\\PCI"
_VENDOR_OFFSET, _DEVICE_OFFSET, _ID_DIGIT_COUNT = len("VEN_"), len("VEN_10DE&DEV_"), 4
# Display controllers, processors and accelerators. A card's other functions, such as audio, have the same vendor.
_GPU_CLASSES = (0x03, 0x0B, 0x12)
_UNREADABLE = "the registry cannot be read"

# A wrong row loses kernels, while a missing one only adds code.
# A range runs from the first to the last ID that pci.ids lists for one chip, and holds no other chip's.
_NVIDIA_IDS = {
    "sm_50": "1340-137d 1380-139d 13b0-13bd",
    "sm_52": "13c0-13fb 1401-1436 17c2-17fd",
    "sm_60": "15f0-15ff",
    "sm_61": "1b00-1b78 1b80-1be1 1c00-1c70 1c81-1cfb 1d01-1d56",
    "sm_70": "1d81-1df6",
    "sm_75": "1e02-1e78 1e81-1ef5 1f02-1f76 1f81-1ff9 2182-21d1",
    "sm_80": "2080-20ff",
    "sm_86": "2200-223f 2414-2460 2480-24fa 2501-2571 2582-25fb",
    "sm_89": "2681-26f5 2702-2770 2782-27fb 2803-2878 2882-28f8",
    "sm_90": "2302-237f",
    "sm_120": "2b85-2bbc 2c02-2c79 2d04-2d79 2d83-2df9 2f04-2f58",
}
# AMD's chips share ID ranges, so only IDs in AMD's list (GPUOpen's device_info) are included. Two chips use 73ff.
_AMD_IDS = {
    "gfx1010": "7310 7312 7318-731b 731e-731f",
    "gfx1012": "7340-7341 7347 734f",
    "gfx1030": "73a0-73a3 73a5 73ab 73ae-73af 73bf",
    "gfx1031": "73c0-73c1 73c3 73df 73ff",
    "gfx1032": "73e0-73e1 73e3 73ef 73ff",
    "gfx1033": "163f",
    "gfx1034": "7420-7423 743f",
    "gfx1035": "164d 1681",
    "gfx1036": "13c0 164e",
    "gfx1100": "7448-744c 745e",
    "gfx1101": "7460-7461 7470 747e",
    "gfx1102": "73f0 7480-7481 7483 7487 7489 748b 7499",
    "gfx1103": "15bf 15c8 1900-1901",
    "gfx1150": "150e",
    "gfx1151": "1586",
    "gfx1200": "7590",
    "gfx1201": "7550-7551",
}


def _encode_id_table(ids: dict[str, str]) -> Bytes:
    """Encode each range in `ids` as its first ID, its last ID, the GPU's name and a space."""
    rows = (
        f"{id_range[:4]}{id_range[-4:]}{name} " for name, id_ranges in ids.items() for id_range in id_ranges.split()
    )
    return constant("".join(rows).encode())


_NVIDIA_TABLE, _AMD_TABLE = _encode_id_table(_NVIDIA_IDS), _encode_id_table(_AMD_IDS)


@kernel
def add_installed_gpus(vendor: int, gpus: GpuSet) -> None:
    """Add the GPUs of `vendor` to `gpus`. The registry also lists removed cards, which only adds code."""
    devices, name, index, gpu_count = registry.open_key(NO_KEY, _PCI_DEVICES_KEY), local(Text), 0, 0
    state = registry.FAILED if devices == NO_KEY else registry.get_subkey_name(devices, 0, name)
    while state == FOUND:
        vendor_id = _parse_hexadecimal(get_text_bytes(name), _VENDOR_OFFSET, _ID_DIGIT_COUNT)
        if vendor_id == _HYPER_V and _may_be_gpu(devices, get_text_bytes(name)):
            select_every_gpu(gpus, "a GPU is virtual")
        elif vendor_id == vendor and _may_be_gpu(devices, get_text_bytes(name)):
            _add_device(gpus, _NVIDIA_TABLE if vendor == NVIDIA else _AMD_TABLE, get_text_bytes(name))
            gpu_count += 1
        index += 1
        state = registry.get_subkey_name(devices, index, name)
    if devices != NO_KEY:
        close_handle(devices)
    if state != EXHAUSTED or not gpu_count:
        select_every_gpu(gpus, "the registry lists no card" if state == EXHAUSTED else _UNREADABLE)


@helper
def _add_device(gpus: GpuSet, table: Bytes, key_name: Bytes) -> None:
    device, is_known = _parse_hexadecimal(key_name, _DEVICE_OFFSET, _ID_DIGIT_COUNT), False
    while table:
        row, table = split_text(table, " ")
        if (
            _parse_hexadecimal(row, 0, _ID_DIGIT_COUNT)
            <= device
            <= _parse_hexadecimal(row, _ID_DIGIT_COUNT, _ID_DIGIT_COUNT)
        ):
            add_gpu(gpus, row[2 * _ID_DIGIT_COUNT :])
            is_known = True
    if not is_known:
        select_every_gpu(gpus, "a GPU is not known")


@helper
def _may_be_gpu(devices: int, name: Bytes) -> bool:
    """Return True unless the hardware IDs of the device's first instance give a class other than a GPU's."""
    device, text, device_class = registry.open_key(devices, name), local(Text), -1
    if device == NO_KEY:
        return True
    has_instance = registry.get_subkey_name(device, 0, text) == FOUND
    instance = registry.open_key(device, get_text_bytes(text)) if has_instance else NO_KEY
    close_handle(device)
    if instance != NO_KEY:
        ids = registry.read_string_value(instance, "HardwareID", text)
        close_handle(instance)
        device_class = (
            _parse_hexadecimal(ids, find_substring(ids, "&CC_") + len("&CC_"), 2)
            if find_substring(ids, "&CC_") >= 0
            else -1
        )
    return device_class < 0 or device_class in _GPU_CLASSES


@helper
def _parse_hexadecimal(text: Bytes, start: int, count: int) -> int:
    """Parse `count` hexadecimal digits at `start` in `text`. Returns -1 if there are fewer."""
    value = 0 if start + count <= len(text) else -1
    for position in range(start, start + count):
        digit = 0
        while value >= 0 and digit < len(HEX_DIGITS) and HEX_DIGITS[digit] != to_lower_case(text[position]):
            digit += 1
        value = value * 16 + digit if value >= 0 and digit < len(HEX_DIGITS) else -1
    return value
