"""Implements the conventions of docs/format.md."""

from typing import NamedTuple

WORD_MASK = (1 << 64) - 1


def compute_hash(value, bits):
    return ((value * 0x9E3779B97F4A7C15) & WORD_MASK) >> (64 - bits)


def unzig(value):
    return (value >> 1) ^ -(value & 1)


def s32(value):
    return ((value + (1 << 31)) & 0xFFFFFFFF) - (1 << 31)


def read_little_endian(data, signed=False):
    return int.from_bytes(data, "little", signed=signed)


class Segment(NamedTuple):
    start: int
    size: int
    kind: int
    image: int
    address: int
    codec: int

    @property
    def end(self):
        return self.start + self.size


class Stream:
    def __init__(self, data):
        self.data, self.position = data, 0

    @property
    def is_consumed(self):
        return self.position == len(self.data)

    def take(self, count):
        self.position += count
        assert self.position <= len(self.data)
        return self.data[self.position - count : self.position]

    def varint(self):
        (byte,) = self.take(1)
        return byte if byte < 0x80 else (byte & 0x7F) | (self.varint() << 7)
