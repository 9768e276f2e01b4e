"""Mutates bytes at random, for the fuzzer and the tests."""

import random

BOUNDARY_VALUES = (0, 1, 2, 0x7F, 0x80, 0xFF, 0xFFFF, 0x7FFFFFFF, 0xFFFFFFFF, 1 << 32, (1 << 63) - 1, (1 << 64) - 1)


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    changed = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4, 12))):
        # Headers are at the start of a file, and section tables at its end.
        edge_distance = min(int(rng.expovariate(1 / 200)), len(changed))
        offset = rng.choice(
            (rng.randint(0, len(changed)), rng.randint(0, len(changed)), edge_distance, len(changed) - edge_distance)
        )
        size, action = rng.choice((1, 1, 2, 4, 8)), rng.randrange(12)
        if action < 4 and offset < len(changed):
            changed[offset] ^= 1 << rng.randrange(8)
        elif action < 6:
            changed[offset : offset + size] = rng.randbytes(size)
        elif action < 8:
            changed[offset : offset + size] = rng.choice(BOUNDARY_VALUES).to_bytes(8, "little")[:size]
        elif action == 8:
            changed[offset : offset + 1] = b"\xff" * rng.choice((2, 4, 8, 9)) + rng.choice((b"\x00", b"\x01", b"\x7f"))
        elif action == 9:
            changed[offset:offset] = changed[rng.randint(0, len(changed)) :][: rng.randint(1, 64)]
        else:
            del changed[offset : offset + size if action == 10 else None]
    return bytes(changed)
