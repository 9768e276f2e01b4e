"""Lists AMD GPU processors, their alternative names, and the generic targets that cover them."""

import itertools
import re
from collections.abc import Iterable, Iterator

_BY_MACHINE_ROW = {
    0x20: "600 601 700 701 702 703 704 - 801 802 803 810 900 902 904 906",
    0x30: "908 909 90c 1010 1011 1012 1030 1031 1032 1033 602 705 805 1035 1034 90a",
    0x40: "940 1100 1013 1150 1103 1036 1101 1102 1200 1250 1151 941 942 - 1201 950",
    0x50: "1310 9-generic 10-1-generic 10-3-generic 11-generic 1152 - 1154 1153 12-generic 1251 "
    "12-5-generic 1172 1170 1171 9-4-generic",
    0x60: "- - 11-7-generic 13-generic",
}
PROCESSOR_OF_MACHINE = {
    first + column: f"gfx{name}"
    for first, names in _BY_MACHINE_ROW.items()
    for column, name in enumerate(names.split())
    if name != "-"
}

_PROCESSORS_BY_GENERIC_TARGET = {
    "gfx9-generic": "900 902 904 906 909 90c",
    "gfx9-4-generic": "942 950",
    "gfx10-1-generic": "1010 1011 1012 1013",
    "gfx10-3-generic": "1030 1031 1032 1033 1034 1035 1036",
    "gfx11-generic": "1100 1101 1102 1103 1150 1151 1152 1153 1154",
    "gfx11-7-generic": "1170 1171 1172",
    "gfx12-generic": "1200 1201",
    "gfx12-5-generic": "1250 1251",
    "gfx13-generic": "1310",
}
GENERIC_TARGET_BY_PROCESSOR = {
    f"gfx{name}": generic for generic, names in _PROCESSORS_BY_GENERIC_TARGET.items() for name in names.split()
}

_CODE_NAMES = {
    "gfx600": "tahiti",
    "gfx601": "pitcairn verde",
    "gfx602": "hainan oland",
    "gfx700": "kaveri",
    "gfx701": "hawaii",
    "gfx703": "kabini mullins",
    "gfx704": "bonaire",
    "gfx801": "carrizo",
    "gfx802": "iceland tonga",
    "gfx803": "fiji polaris10 polaris11",
    "gfx805": "tongapro",
    "gfx810": "stoney",
}
PROCESSOR_OF_CODE_NAME = {name: processor for processor, names in _CODE_NAMES.items() for name in names.split()}
_R600_NAMES = "r600 aruba barts caicos cayman cedar cypress hemlock juniper palm redwood sumo sumo2 turks"
R600_PROCESSORS = frozenset(_R600_NAMES.split())

_KNOWN_PROCESSORS = frozenset(PROCESSOR_OF_MACHINE.values())
PROCESSORS = tuple(name for name in PROCESSOR_OF_MACHINE.values() if name not in _PROCESSORS_BY_GENERIC_TARGET)
UNNAMED_PREFIX = "gfx0x"
"""Prefix of a processor that is newer than this table. Its ELF machine number follows."""

FEATURES = ("sramecc", "xnack")
SPIRV = "amdgcnspirv"
ANY_PROCESSOR = ("amdgcn", SPIRV)
"""Targets of intermediate code, which is compiled at run time for any AMD GPU."""
PROCESSOR_PATTERN = r"gfx\d+(?:(?:-\d+)?-generic|[0-9a-z]*(?:-strict)?)"


def get_generation(processor: str) -> int:
    """Return the major version of `processor` (9 for gfx90a, 11 for gfx1100), or 0 if the name has none."""
    match = re.fullmatch(r"gfx(\d+)(?:(?:-\d+)?-generic|[0-9a-z]{2}(?:-strict)?)", processor)
    return int(match[1]) if match else 0


def parse_subarchitecture(name: str) -> str | None:
    """Return the target ID for LLVM's subarchitecture `name`, or None if `name` is not one.

    Two characters after the dot name a processor (`amdgpu9.50` is gfx950), and fewer a generic target (`amdgpu9.4`).
    """
    match = re.fullmatch(r"amdgpu(\d\d?)(?:\.(\d[0-9a-f]?))?(?:-amd-amdhsa-*)?((?::\w+[+-])*)", name)
    if not match:
        return None
    major, minor, features = match.groups("")
    if len(minor) == 2:
        return f"gfx{major}{minor}{features}"
    return f"gfx{major}{minor and '-'}{minor}-generic{features}"


def is_known_processor(processor: str) -> bool:
    return processor in _KNOWN_PROCESSORS


def iter_feature_settings(features: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """Return every assignment of `FEATURES` that is consistent with `features`, such as `xnack-`."""
    feature_signs = {feature[:-1]: feature[-1] for feature in features}
    return itertools.product(*([name + sign for sign in feature_signs.get(name, "+-")] for name in FEATURES))
