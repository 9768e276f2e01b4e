"""The LIEF worker script. It reads length-prefixed Mach-O files from stdin, and prints one JSON line of sections for
each.
"""

import io
import json
import sys
from typing import Any

_MACHO_HAS_INSTRUCTIONS = 0x80000400


def _read_sections(lief: Any, data: bytes) -> list[tuple[str, bool, int, int, int]]:
    binary = lief.MachO.parse(io.BytesIO(data)).at(0)
    rows = []
    for section in binary.sections:
        is_code = int(section.flags) & _MACHO_HAS_INSTRUCTIONS
        name = section.name if isinstance(section.name, str) else ""
        if section.offset:
            rows.append((name, bool(is_code), section.virtual_address, section.offset, section.size))
    return rows


def main() -> None:
    import lief

    lief.logging.disable()
    while length := sys.stdin.buffer.read(8):
        print(json.dumps(_read_sections(lief, sys.stdin.buffer.read(int.from_bytes(length, "little")))), flush=True)


if __name__ == "__main__":
    main()
