"""Presents each wheel in an index as one file."""

import re

from .. import kernels
from ..index import Index
from ..schema import NONE
from .stored_wheel import SUMMARY_NAME, WHEEL_SUFFIX, find_wheels

_SUMMARY_NAME_END = re.compile(re.escape(f"{WHEEL_SUFFIX}/{SUMMARY_NAME}\0".encode()))


class WheelIndex(Index):
    """A view in which each layout file has its wheel's name and size, and the wheel's other files are hidden."""

    def __init__(self, source: Index) -> None:
        super().__init__(source._archive)
        strings, file_sizes, files = list(source.strings), list(source.file_sizes), source.files
        names = [strings[name] for name in files.name]
        links = {name: strings[link] for name, link in zip(names, files.link, strict=True) if link != NONE}
        self.wheels = {wheel.layout_file: wheel for wheel in find_wheels(names, links)}
        for file, wheel in self.wheels.items():
            strings[files.name[file]], file_sizes[file] = wheel.name, wheel.size
        self.hidden_files = {file for wheel in self.wheels.values() for file in wheel.files.values()} - {*self.wheels}
        self.__dict__.update(strings=strings, file_sizes=file_sizes)


def create_wheel_view(index: Index) -> Index:
    """Return `index` itself if it has no wheel. That check creates no object for each file."""
    has_wheels = _SUMMARY_NAME_END.search(kernels.get_index_strings(index._archive.address))
    return WheelIndex(index) if has_wheels and not index.first_rows else index
