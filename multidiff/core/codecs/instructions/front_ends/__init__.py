"""Front ends, which convert machine code to records. Only the encoder depends on instruction sets."""
