"""Holds the commands that need no encoder, and the code that runs every command.

A command is a module with `PURPOSE`, `EXAMPLES`, `add_arguments(parser)` and `run(arguments, console)`.
It is imported only when it is run, or when all commands are listed.
"""

COMMANDS = {name: f"{__name__}.{name}" for name in ("extract", "list", "verify", "cache")}
"""The module name of each command."""
