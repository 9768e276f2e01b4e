"""Builds Windows libraries and programs around given containers, and runs them with a mock runtime under Wine."""

import os
import re
import shutil
import subprocess

from multidiff.runtime.formats import pe
from tests.hosts import MOCKS, extract_code, parse_printed_containers
from tests.wine import to_windows_path

SOURCES = MOCKS / "windows"
# The linker options for each kind of file that can be laid out again.
KINDS = {
    "dll": "/dll /entry:start_library /debug",
    "dll-with-symbols": "/dll /entry:start_library /debug:symtab /filealign:4096",
    "program": "/entry:start_program /subsystem:console",
    "fixed-program": "/entry:start_program /subsystem:console /fixed",
}
SUFFIXES = {kind: ".exe" if "program" in kind else ".dll" for kind in KINDS}


class WindowsHosts:
    """`tool` is the fixture of that name, and `wine` runs a command under Wine."""

    def __init__(self, tool, wine, directory):
        self.tool, self.wine, self.directory = tool, wine, directory
        tool("llvm-dlltool-22", "-m", "i386:x86-64", "-d", SOURCES / "kernel32.def", "-l", directory / "kernel32.lib")
        self.link(SOURCES / "runtime.c", directory / "runtime.dll", "/dll", "/noentry")

    def get_runner(self, *defines):
        """Return the program `load.c`, which is built once for each set of `defines`."""
        path = self.directory / f"load{''.join(defines).replace('=', '')}.exe"
        options = ["/entry:start", "/subsystem:console", self.directory / "runtime.lib"]
        return path if path.exists() else self.link(SOURCES / "load.c", path, *options, compiler_options=defines)

    def import_library(self, name, functions, directory):
        definitions = directory / f"{name}.def"
        definitions.write_text("\n".join([f"LIBRARY {name}", "EXPORTS", *functions]))
        self.tool("llvm-dlltool-22", "-m", "i386:x86-64", "-d", definitions, "-l", definitions.with_suffix(".lib"))
        return definitions.with_suffix(".lib")

    def link(self, source, output, *options, compiler_options=()):
        object_path, target = output.with_suffix(".obj"), "--target=x86_64-pc-windows-msvc"
        compiler_options = [target, "-O1", "-ffreestanding", "-nostdlib", f"-I{SOURCES}", *compiler_options]
        self.tool("clang-22", *compiler_options, "-c", source, "-o", object_path, cwd=output.parent)
        libraries = ["/nodefaultlib", "/merge:.CRT=.rdata", self.directory / "kernel32.lib"]
        self.tool("lld-link-22", object_path, *libraries, *options, f"/out:{output}")
        return output

    def build(self, path, containers, kind="dll", *options, source=None, compiler_options=()):
        """Container N is the symbol `unitN`. Without `source`, each gets a wrapper that a constructor registers."""
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = []
        for index, container in enumerate(containers):
            (path.parent / f"unit{index}").write_bytes(container)
            lines.append(f"{'FATBIN' if container[0] == 0x50 else 'BUNDLE'}(unit{index})")
        (path.parent / "host.c").write_text('#include "host.h"\n' + (source or "\n".join(lines)))
        options = [*KINDS[kind].split(), *options, self.directory / "runtime.lib"]
        return self.link(path.parent / "host.c", path, *options, compiler_options=compiler_options)

    def run(self, path, *other_paths, defines=(), **variables):
        """Load libraries, or run a program."""
        if not path.with_name("runtime.dll").exists():
            shutil.copy(self.directory / "runtime.dll", path.parent)
        command = (
            [path]
            if path.suffix == ".exe"
            else [self.get_runner(*defines), *map(to_windows_path, (path, *other_paths))]
        )
        inherited = {name: None for name in os.environ if name.startswith("MULTIDIFF_")}
        environment = {**inherited, "MULTIDIFF_CACHE_DIR": None, "MULTIDIFF_CACHE_SIZE": 0, **variables}
        process = self.wine(*command, text=False, **environment)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command, stderr=process.stderr)
        return process

    def get_registered_code(self, path, *other_paths, **variables):
        """Return the code in each container that the runtime receives. Standard error must be empty."""
        process = self.run(path, *other_paths, **variables)
        assert not process.stderr, process.stderr
        return [extract_code(container) for container in parse_printed_containers(process.stdout)]

    def read_interface(self, path):
        """Return what other files and tools depend on: exports, debug records and symbol addresses."""
        listing = self.tool("llvm-readobj-22", "--coff-exports", "--coff-debug-directory", path)
        image = pe.parse(memoryview(path.read_bytes()))
        records = [
            bytes(image.data[offset : offset + size]) for size, _, offset in image.read_rows(pe.DEBUG, pe.DEBUG_ROW)
        ]
        return re.findall(r"(?:Name|RVA|PDBGUID): .*", listing), records, self.tool("llvm-nm-22", path)

    def signed(self, path):
        """Return a signed copy of `path`, after verifying its signature."""
        key, certificate, output = (
            self.directory / "key",
            self.directory / "certificate",
            path.with_stem(f"signed-{path.stem}"),
        )
        if not key.exists():
            request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext extendedKeyUsage=codeSigning"
            self.tool("openssl", *request.split(), "-keyout", key, "-out", certificate)
        self.tool("osslsigncode", "sign", "-certs", certificate, "-key", key, "-in", path, "-out", output)
        self.tool("osslsigncode", "verify", "-CAfile", certificate, output)
        return output
