"""Encodes planned blocks into stored bytes, and builds the index that describes them."""
