"""Proves from a file's host code that only a vendor's runtime reads its containers, so that rebuilding can wait."""
