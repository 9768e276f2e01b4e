"""Provides the code of a range of containers: from the cache, or else by decoding the archive."""
