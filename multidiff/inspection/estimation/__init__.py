"""Estimates the size of the output of `pack`, and its CPU time, without packing."""
