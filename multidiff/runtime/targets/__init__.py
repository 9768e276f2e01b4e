"""Parses target names, and decides which code is compatible with which device."""
