"""File output and the user's cache."""
