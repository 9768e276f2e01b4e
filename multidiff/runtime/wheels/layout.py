"""A wheel's layout file, which has what its zip file holds apart from its members' names and contents."""

import itertools
import json
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import Malformed, require
from .zip_headers import ZipMember, build_skeleton

# Names and sizes are in the archive's index.
_STORED_FIELDS = ZipMember._fields[2:]


class WheelLayout(NamedTuple):
    members: Sequence[ZipMember]
    """In the order of the zip file."""
    sha256: str | None
    """The digest of the original wheel, or None if the layout gives only an equivalent one."""


def format_layout(layout: WheelLayout) -> bytes:
    """Each field is a column, since most have one value and then compress to almost nothing."""
    ranks = {name: rank for rank, name in enumerate(sorted(member.name for member in layout.members))}
    order = [0, *(ranks[member.name] for member in layout.members)]
    columns = {field: [getattr(member, field) for member in layout.members] for field in _STORED_FIELDS}
    rank_deltas = [rank - previous for previous, rank in itertools.pairwise(order)]
    return json.dumps({"sha256": layout.sha256, "rank_deltas": rank_deltas, **columns}, separators=(",", ":")).encode()


def parse_layout(data: bytes, sizes: Mapping[str, int]) -> WheelLayout:
    """`sizes` is keyed by the names of all members. Raises Malformed."""
    names = sorted(sizes)
    try:
        document = json.loads(data)
        ranks = list(itertools.accumulate(document["rank_deltas"]))
        require(sorted(ranks) == [*range(len(names))], f"a wheel's layout does not list its {len(names)} members")
        rows = zip(ranks, *(document[field] for field in _STORED_FIELDS), strict=True)
        members = [ZipMember(names[rank], sizes[names[rank]], *fields) for rank, *fields in rows]
        require(all(type(member.level) is int for member in members), "a wheel's layout has an invalid level")
        # Formatting the headers checks the type and the range of every other field.
        build_skeleton(members, [0] * len(members))
        return WheelLayout(members, document["sha256"])
    except (KeyError, TypeError, ValueError, RecursionError, struct.error) as error:
        raise Malformed(f"a wheel's layout is invalid: {error}") from error
