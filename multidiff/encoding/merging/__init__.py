"""Merges archives by staging their files and encoding them again as one archive."""
