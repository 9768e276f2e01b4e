"""Encodes input files as an archive."""
