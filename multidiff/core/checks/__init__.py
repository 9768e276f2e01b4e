"""Checksums and digests. The core implements them itself, since it depends only on libc."""
