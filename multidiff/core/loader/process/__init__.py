"""Reads and modifies the ELF objects of the running process."""
