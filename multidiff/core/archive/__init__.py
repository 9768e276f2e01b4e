"""Reading an archive: opening it, decoding its blocks and assembling verified members."""
