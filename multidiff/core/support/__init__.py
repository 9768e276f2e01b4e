"""Shared utilities for kernels: memory allocation, integers, text, threads and failures."""
