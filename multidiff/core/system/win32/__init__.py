"""The Windows implementations of the modules in the parent package.

They use only kernel32 and ntdll and load no library, so they may run under the loader lock. A path is NUL-terminated
UTF-8 with forward slashes.
"""
