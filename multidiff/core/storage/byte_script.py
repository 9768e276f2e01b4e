"""Applies a byte-level edit script to the parent's stream.

A script has three parts. `commands` holds triples of varints: a literal count, a copy count, and a signed change of the
distance between the two streams. `literals` holds the literal bytes. `corrections` holds one delta for each copied
byte, so that a copy can span scattered changes.
"""

from multidiff.core.language import Bytes, helper
from multidiff.core.language.primitives import copy
from multidiff.core.support.failures import require
from multidiff.core.support.words import decode_zigzag, get_varint


@helper
def apply_script(commands: Bytes, literals: Bytes, corrections: Bytes, parent: Bytes, output: Bytes) -> None:
    """Write the patched stream to `output`, whose length must be `len(literals) + len(corrections)`."""
    offset = written = distance = 0
    while offset < len(commands):
        literal_count, offset = get_varint(commands, offset, len(commands))
        copy_count, offset = get_varint(commands, offset, len(commands))
        distance_delta, offset = get_varint(commands, offset, len(commands))
        require(offset <= len(commands), "edit script is truncated at byte {}", len(commands))
        require(
            0 <= literal_count <= len(literals), "edit script needs {} literals, has {}", literal_count, len(literals)
        )
        copy(literals[:literal_count], output[written:])
        literals = literals[literal_count:]
        written = written + literal_count
        distance = distance + decode_zigzag(distance_delta)
        if copy_count:
            source = written + distance
            available = len(corrections)
            require(0 < copy_count <= available, "edit script needs {} corrections, has {}", copy_count, available)
            is_in_parent = 0 <= source <= len(parent) - copy_count
            require(is_in_parent, "edit script copy at offset {} exceeds parent size {}", source, len(parent))
            old, new = parent[source:], output[written:]
            for index in range(copy_count):
                new[index] = old[index] + corrections[index]
            corrections, written = corrections[copy_count:], written + copy_count
    require(written == len(output), "edit script produces {} bytes, expected {}", written, len(output))
