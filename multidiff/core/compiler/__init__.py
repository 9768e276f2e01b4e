"""The ahead-of-time compiler of the core. Only this package needs numba, llvmlite and zig.

Numba reads the bytecode, infers types and lowers control flow. `operations` and `primitives` generate the code for the
language's own types, `objects` optimises it for a machine, and `products` links it.
"""
