"""A library that has been examined, and can be packed individually or into a store."""

import dataclasses
from typing import NamedTuple

from multidiff.encoding.scan.inputs import InputFile
from multidiff.packing.batch import Library
from multidiff.packing.host import ContainersByReason, Host, Unpackable, analyze_host
from multidiff.packing.libraries.conda_prefix import exclude_stored_prefix
from multidiff.packing.outcomes import Outcome, Staying
from multidiff.runtime.files.names import path_to_name
from multidiff.runtime.ranges import Range


class Packable(NamedTuple):
    library: Library
    file: InputFile
    """The input file, named by its base name."""
    host: Host

    @property
    def file_in_store(self) -> InputFile:
        """The input file, named by its whole relative path."""
        return dataclasses.replace(self.file, name=path_to_name(self.library.relative_path))

    def make_packed_outcome(self, closed_size: int, store: str | None = None) -> Outcome:
        """Return the outcome, once the output is written."""
        self.file.check_unchanged()
        sizes = self.file.size, self.library.output.stat().st_size
        staying, load_time_code = _sum_by_reason(self.host.unmovable), _sum_by_reason(self.host.load_time_containers)
        return Outcome(
            self.library.relative_path, *sizes, None, staying, closed_size, store=store, load_time_code=load_time_code
        )

    def make_unchanged_outcome(self, reason: str) -> Outcome:
        """Return the outcome for a library that is left unchanged for `reason`."""
        return self.library.make_unchanged_outcome(
            reason, _sum_by_reason({**self.host.unmovable, reason: self.host.containers})
        )


def examine_library(library: Library, drop_signatures: bool, may_map: bool = True) -> Packable | Outcome:
    """Return an outcome if `library` cannot be packed. Unless `may_map`, it is read, which keeps no file open."""
    file = library.get_input_file()
    data = file.map() if may_map else memoryview(file.read(Range(0, file.size)))
    try:
        return Packable(
            library, file, exclude_stored_prefix(analyze_host(data, drop_signatures), library.prefix_placeholder)
        )
    except Unpackable as refusal:
        return library.make_unchanged_outcome(str(refusal), _sum_by_reason(refusal.unmovable))


def _sum_by_reason(containers: ContainersByReason) -> tuple[Staying, ...]:
    return tuple(
        Staying(sum(container.size for container in group), reason) for reason, group in containers.items() if group
    )
