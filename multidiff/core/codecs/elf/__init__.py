"""The codec for the tables of 64-bit ELF files. Each field is coded relative to a prediction from the rest of the
file.
"""
