"""The core's entry points: for C programs through `multidiff.h`, and for the Python runtime."""
