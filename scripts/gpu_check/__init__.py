"""Checks on a machine with a GPU that thin and packed builds behave as their originals: `python -m scripts.gpu_check`.

The checks run multidiff as a subprocess and import nothing else from the checkout, so an installed wheel is enough.
"""

from .sample import generate_units, get_compile_options

__all__ = ["generate_units", "get_compile_options"]
