"""Parsers for the object file formats of the inputs."""
