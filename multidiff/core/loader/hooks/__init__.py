"""Defers rebuilding until the vendor's runtime needs the code.

`registration.py` proves which runtime receives a library's containers. `cuda.py` and `hip.py` intercept that runtime's
calls with `detours.py`, and notify the libraries in `subscriptions.py`. `unloading.py` unsubscribes a library.
"""
