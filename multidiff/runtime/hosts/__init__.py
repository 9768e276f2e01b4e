"""The host files that hold containers, and how each format is laid out again when the containers change size."""
