"""Encodes updates: archives that borrow blocks from the previous release, and code new blocks against them."""
