"""Container images: OCI layouts and `docker save` archives. `package.py` is the entry point."""
