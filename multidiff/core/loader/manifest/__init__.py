"""The tables that `pack` writes for the loader: their layout, their validation, and selecting entries from them."""
