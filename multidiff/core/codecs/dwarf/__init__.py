"""The codec for DWARF 2 to 5. It derives offsets, codes references as indexes, and codes addresses as instructions or
rows.
"""
