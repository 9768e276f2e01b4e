"""Rewrites the libraries in files, wheels and directories, and publishes the results."""
