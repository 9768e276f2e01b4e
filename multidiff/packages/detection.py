"""Selects the files worth parsing from their headers, since a package may have thousands of others."""

from multidiff.encoding.scan import foreign
from multidiff.runtime.containers.registry import MAGICS
from multidiff.runtime.formats import ar, coff, elf, pe

_MAGICS = (elf.MAGIC, ar.MAGIC, pe.MAGIC, *(machine.to_bytes(2, "little") for machine in coff.MACHINES), *MAGICS)


def may_hold_device_code(header: bytes) -> bool:
    return header.startswith(_MAGICS) or bool(foreign.detect_machine(memoryview(header)))
