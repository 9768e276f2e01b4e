"""The loader in a packed library, which rebuilds the library's device code on first use. Compiled, it is the *stub*.

`start.py` is the entry point. It reads the `manifest` and installs `hooks` in the vendor's runtime. When one is called,
`rebuilding` provides the code for the runtime's GPUs, and `library.py` points the wrappers to it. All of this runs in
another program's process, which it must never crash or block: see `system/isolation.py`.
"""

from typing import NamedTuple

from multidiff.runtime.codec_table import RARE_CODECS

ENTRY_SYMBOL = "multidiff_start"
WINDOWS_ENTRY_SYMBOL, TLS_CALLBACK_SYMBOL = "multidiff_start_on_windows", "multidiff_tls_callback"
STUB_PATH = "core/loader/stub-{variant}-{machine}.so"
WINDOWS_STUB_PATH = "core/loader/stub-{variant}-win_amd64.dll"
"""Both paths are relative to the package."""
FULL, LEAN = "full", "lean"
ONLY_IN_FULL = tuple(
    f"multidiff.core.{decoder}.decoder"
    for decoder in (
        *(f"codecs.{codec.name.lower()}" for codec in sorted(RARE_CODECS)),
        "codecs.instructions.mixed",
        "storage.mixed",
    )
)
"""These decoders are half of the full stub, and most libraries do not need them."""


_SLOW_PREDICTORS = tuple(
    f"multidiff.core.vendor.predictors.{name}" for name in ("greedy", "optimal", "prices", "tree", "lz4_chains")
)
"""The loader compresses only with the fast predictors."""
_ONLY_FOR_OLD_ARCHIVES = ("multidiff.core.codecs.instructions.single_pass",)
"""A stub reads only the archive that was written with it."""


class StubBuild(NamedTuple):
    variant: str
    entry_module: str
    exports: tuple[str, ...]
    absent: tuple[str, ...] = ()
    """The modules whose kernels are omitted, and fail if they are called."""
    machines: tuple[str, ...] = ("x86_64", "aarch64")


STUBS = tuple(
    StubBuild(variant, f"{__name__}.{entry}", symbols, (*absent, *_ONLY_FOR_OLD_ARCHIVES), machines)
    for variant, absent in ((FULL, _SLOW_PREDICTORS), (LEAN, (*_SLOW_PREDICTORS, *ONLY_IN_FULL)))
    for entry, symbols, machines in (
        ("start", (ENTRY_SYMBOL,), ("x86_64", "aarch64")),
        ("windows.start", (WINDOWS_ENTRY_SYMBOL, TLS_CALLBACK_SYMBOL), ("win_amd64",)),
    )
)
