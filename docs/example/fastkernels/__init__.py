"""A package that ships one archive of x86-64-v2, v3 and v4 builds, and loads the best for this CPU."""

import ctypes
from importlib import resources

import multidiff

with multidiff.open((resources.files(__name__) / "builds.mdiff").read_bytes()) as _archive:
    library = ctypes.CDLL(str(_archive.path("libkernels.so", arch="native")))

library.fractal_steps.argtypes = [ctypes.c_double, ctypes.c_double, ctypes.c_int]
