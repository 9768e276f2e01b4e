"""Linking object files into a shared library, with zig."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from multidiff.core.compiler.diagnostics import CompileError
from multidiff.core.compiler.machines import MACHINES, OLDEST_GLIBC
from multidiff.core.compiler.sources import ROOT

OBJECT_CACHE = ROOT / "build" / "objects"
_PUBLIC_LIBRARY = "libmultidiff"
"""On Windows, C programs need an import library for this one."""
_CALLED_BY_LLVM = ("memcmp", "memcpy", "memmove", "memset", "strlen", "___chkstk_ms == __chkstk")
"""ntdll exports these functions in every process, but zig's import library for ntdll omits them."""
_WINDOWS_LIBRARIES = ("kernel32", "ntdll", "api-ms-win-core-synch-l1-2-0")


def _prepare_linux_options(processor: str, exports: Sequence[str], linked: Path) -> list[str]:
    script = linked.with_name("exports")
    script.write_text("{" + "".join(f'"{name}";' for name in exports).join(["global:", "local:*;};"]))
    flags = [f"--version-script={script}", "--eh-frame-hdr", "-z,defs", f"-soname,{linked.name}"]
    return ["-target", f"{processor}-linux-gnu.{OLDEST_GLIBC}", *(f"-Wl,{flag}" for flag in flags)]


def _prepare_windows_options(processor: str, exports: Sequence[str], linked: Path) -> list[str]:
    """Link without a C runtime, so that the library needs no initialisation."""
    definitions, ntdll = linked.with_suffix(".def"), linked.with_name("c-functions.def")
    definitions.write_text("EXPORTS\n" + "".join(f'"{name}"\n' for name in exports))
    ntdll.write_text("\n".join(["LIBRARY ntdll.dll", "EXPORTS", *_CALLED_BY_LLVM]))
    _run_zig("dlltool", "-m", "i386:x86-64", "-d", ntdll, "-l", ntdll.with_suffix(".lib"))
    libraries = [str(ntdll.with_suffix(".lib")), *(f"-l{name}" for name in _WINDOWS_LIBRARIES)]
    flags = ["-Wl,--entry=_DllMainCRTStartup", f"-Wl,--out-implib,{linked.with_suffix('.lib')}"]
    return ["-target", f"{processor}-windows-gnu", "-nostdlib", *flags, str(definitions), *libraries]


def _run_zig(*arguments: str | Path) -> None:
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(OBJECT_CACHE / "zig"))
    if status := subprocess.call([sys.executable, "-m", "ziglang", *arguments], env=os.environ | caches):
        raise CompileError(f"cannot link the core: `zig {arguments[0]}` exited with status {status}")


def link_library(objects: Sequence[bytes], exports: Sequence[str], machine: str, output: Path, *options: str) -> None:
    """Link the code that `exports` reach into `output`. The file is replaced atomically, since it may be loaded."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".link") as scratch:
        paths = [Path(scratch, f"{index}.o") for index in range(len(objects))]
        for path, contents in zip(paths, objects, strict=True):
            path.write_bytes(contents)
        linked, target = Path(scratch, output.name), MACHINES[machine]
        platform_options = (_prepare_windows_options if target.is_windows else _prepare_linux_options)(
            target.processor, exports, linked
        )
        _run_zig(
            "cc",
            "-shared",
            "-O2",
            "-g",
            "-fno-sanitize=all",
            "-Wl,--gc-sections",
            *platform_options,
            *options,
            *paths,
            "-o",
            linked,
        )
        if target.is_windows and output.stem == _PUBLIC_LIBRARY:
            linked.with_suffix(".lib").replace(output.with_suffix(".lib"))
        linked.replace(output)
