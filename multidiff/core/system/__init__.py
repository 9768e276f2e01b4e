"""The core's interface to the operating system.

`libc.py` and `windows.py` declare the system functions that several modules share. `isolation.py` is Linux-only. The
other modules support both systems, and their longer Windows implementations are in `win32`.
"""
