"""Builds the manifest, which describes a packed file's containers to its loader. Start at `writer.py`."""
