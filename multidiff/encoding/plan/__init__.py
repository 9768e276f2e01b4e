"""Assigns pieces to blocks and chooses the blocks' parents, based on content sketches."""
