"""The `source` parameter of `pack`, `thin` and `unpack`, which is one path or several."""

import os
from collections.abc import Iterable
from typing import TypeAlias

from multidiff.encoding.scan.inputs import PathName
from multidiff.packing.outcomes import Packed

Sources: TypeAlias = PathName | Iterable[PathName]


def select_results(source: Sources, results: list[Packed]) -> Packed | list[Packed]:
    """Return one result for one path, and otherwise the list."""
    return results[0] if isinstance(source, str | os.PathLike) else results
