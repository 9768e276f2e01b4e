"""The LZ stream coding: literals and matches, range-coded with adaptive frequencies."""
