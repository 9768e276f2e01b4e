"""Zstandard frames as RFC 8878 specifies them: a decoder, and a writer that takes the matches as input."""
