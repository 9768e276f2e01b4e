"""Converts the stub's unwind tables into a `.debug_frame` section for the host file.

The host's own unwind table cannot grow. Registering the stub's with libgcc would serialize every C++ exception of the
process on one lock, on which a forked child can deadlock. Only debuggers and profilers therefore get the tables.
"""

import struct

SECTION = ".debug_frame"
_RECORD_HEADER, _START_ADDRESS = struct.Struct("<II"), struct.Struct("<i")
_CIE_ID = 0xFFFFFFFF
_MAX_STUB_SIZE = 1 << 20


def build_debug_frames(eh_frame: bytes, address: int) -> bytes:
    """Convert `eh_frame`, which would have been loaded at `address`.

    Its start addresses are 32-bit and PC-relative. They cannot hold an absolute address above 2 GiB, so the result is
    then empty.
    """
    frames, position = bytearray(eh_frame), 0
    if address + _MAX_STUB_SIZE >= 1 << 31:
        return b""
    while position + _RECORD_HEADER.size <= len(frames) and (record := _RECORD_HEADER.unpack_from(frames, position))[0]:
        size, cie_distance = record
        _RECORD_HEADER.pack_into(frames, position, size, position + 4 - cie_distance if cie_distance else _CIE_ID)
        if cie_distance:
            (start,) = _START_ADDRESS.unpack_from(frames, position + _RECORD_HEADER.size)
            _START_ADDRESS.pack_into(frames, position + _RECORD_HEADER.size, start + address)
        position += 4 + size
    return bytes(frames[:position])
