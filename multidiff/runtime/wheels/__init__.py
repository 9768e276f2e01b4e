"""Wheels that an archive stores as their members, and rebuilds as zip files. `docs/format/wheels.md` has the format."""
