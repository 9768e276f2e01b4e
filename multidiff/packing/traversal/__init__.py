"""The traversal of inputs that `pack`, `thin` and `unpack` share. `rewriting.py` is its entry point."""
