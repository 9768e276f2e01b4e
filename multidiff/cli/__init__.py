"""Implements the `multidiff` program: the runtime's commands, and one module for each command that needs the encoder.

`runtime/cli` describes a command's module. These modules call the library through `multidiff.NAME`, which is imported
on first use, so that `--help` stays fast.
"""
