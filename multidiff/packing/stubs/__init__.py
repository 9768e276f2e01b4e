"""Splits the compiled loaders into parts that can be embedded in another file. Start at `selection.py`."""
