"""Bidirectional serializers: kernels that visit a structure's fields in the same order to encode and to decode it.

Control flow depends only on fields that are already coded, so one routine serves both directions.
"""
