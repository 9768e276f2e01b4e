"""Slow reference decoders that check the specifications: they follow docs/format line by line, and use none of the
core.
"""
