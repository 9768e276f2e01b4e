"""The user's cache: its location, trust checks, locks, validation stamps, size accounting and eviction.

The loader calls these kernels directly, and the Python runtime calls them through `api.py`. `code/` has one file for
each entry, and `files/` has one directory for each entry.
"""
