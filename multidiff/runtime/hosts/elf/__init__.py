"""Linked ELF libraries and programs."""
