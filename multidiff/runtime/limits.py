"""Hard limits, which bound the memory and time that a small crafted input can consume."""

MIB = 1 << 20

MAX_FILE_SIZE = 1 << 40
MAX_PATH_LENGTH = 4096
"""Linux's PATH_MAX. A longer name can be stored and read, but not extracted or followed as a symlink."""
MAX_SYMLINK_HOPS = 40
"""The number of symlinks that Linux follows in one path."""
MAX_MEMBERS = 1 << 22
MAX_INDEX_SIZE = 1024 * MIB
# The index of real files never has a higher compression ratio than this.
MAX_INDEX_EXPANSION = 4096

MAX_BLOCK_SIZE = 128 * MIB
MAX_PARENT_DEPTH = 4

MAX_UNPACKED_SIZE = 4096 * MIB
# Real device code compresses by a factor of 3 to 100. The slack allows for zero-filled tables.
MAX_VENDOR_EXPANSION = 1024
VENDOR_EXPANSION_SLACK = 64 * MIB
MAX_ENTRIES_IN_SLOT = 256
MAX_CONTAINER_ENTRIES = 1 << 16

DEFAULT_CACHE_SIZE = 128 * MIB
# Memory use grows with the thread count, so more threads than this must be requested explicitly.
MAX_DEFAULT_THREADS = 16

STREAM_BYTES_PER_BYTE, STREAM_SLACK = 8, 4 * MIB
"""The limit on the total decompressed size of a block's streams."""
