"""Compiles the core when a wheel is built. MULTIDIFF_MACHINE names another machine to build for."""

import os
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CoreHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise RuntimeError(
                f"multidiff can be built only on Linux, not on {sys.platform}: install a wheel from scripts/wheels"
            )
        os.environ["MULTIDIFF_BUILDING"] = "1"
        sys.path.insert(0, self.root)
        from multidiff.core.compiler import products
        from multidiff.core.compiler.machines import MACHINES, OLDEST_GLIBC

        machine = os.environ.get("MULTIDIFF_MACHINE", platform.machine())
        build_data["pure_python"] = False
        linux = f"manylinux_{OLDEST_GLIBC.replace('.', '_')}_{machine}"
        build_data["tag"] = f"py3-none-{machine if MACHINES[machine].is_windows else linux}"
        if version == "editable":
            # A checkout compiles again whenever its sources change.
            build_data["dependencies"] += self.metadata.build.requires
            products.build_libraries(Path(self.root, "multidiff"), machine)
            return
        self._scratch = tempfile.TemporaryDirectory()
        built = products.build_libraries(Path(self._scratch.name), machine, is_stripped=True)
        # llvmlite can assemble the x86-64 inline assembly only on an x86-64 host.
        for packed_machine in MACHINES if platform.machine() == "x86_64" else [machine]:
            built += products.build_stubs(Path(self._scratch.name), packed_machine)
            built.append(products.build_sdist_core(Path(self._scratch.name), packed_machine))
        for path in built:
            build_data["force_include"][str(path)] = f"multidiff/{path.relative_to(self._scratch.name)}"
