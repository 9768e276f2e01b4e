"""Kernels that find matches and periodicity in byte strings. Only the encoder uses them."""
