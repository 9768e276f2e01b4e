"""Scans the inputs for files, containers, targets, families and segments."""
