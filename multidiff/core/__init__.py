"""The native core: numba sources that are compiled when the wheel is built, into libraries that need only libc."""
