"""The files that stand for a wheel in an archive."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

WHEEL_SUFFIX = ".whl"
LAYOUT_NAME = ".multidiff-wheel"
SUMMARY_NAME = f"{LAYOUT_NAME}.size"
"""A link whose destination has the wheel's size. It is in the index, so an update can be listed without its base."""
_INEXACT_SUFFIX = " repacked"
_SUMMARY = re.compile(rf"([0-9]{{1,13}})({_INEXACT_SUFFIX})?")


class StoredWheel(NamedTuple):
    name: str
    size: int
    is_exact: bool
    files: dict[str, int]
    """The row of each file under `name`, keyed by relative name. The layout and the summary are among them."""

    @property
    def layout_file(self) -> int:
        return self.files[LAYOUT_NAME]

    @property
    def member_files(self) -> dict[str, int]:
        return {name: file for name, file in self.files.items() if name not in (LAYOUT_NAME, SUMMARY_NAME)}


def format_summary(size: int, is_exact: bool) -> str:
    return str(size) if is_exact else f"{size}{_INEXACT_SUFFIX}"


def find_wheels(names: Sequence[str], links: Mapping[str, str]) -> list[StoredWheel]:
    """`names` has all files in the order of their rows, and `links` has the destination of each link."""
    wheels = {}
    for name, destination in links.items():
        if name.endswith(f"{WHEEL_SUFFIX}/{SUMMARY_NAME}") and (summary := _SUMMARY.fullmatch(destination)):
            wheel_name = name.rpartition("/")[0]
            wheels[wheel_name] = StoredWheel(wheel_name, int(summary[1]), not summary[2], {})
    for file, name in enumerate(names if wheels else ()):
        for suffix in re.finditer(rf"\{WHEEL_SUFFIX}/", name):
            if wheel := wheels.get(name[: suffix.end() - 1]):
                wheel.files[name[suffix.end() :]] = file
                break
    return [wheel for wheel in wheels.values() if LAYOUT_NAME in wheel.files]
