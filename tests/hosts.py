"""Links libraries and programs around given containers, and reports what they register with a mock GPU runtime."""

import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

from tests.builders import (
    build_fatbin,
    build_fatbin_entry,
    build_hip_bundle,
    parse_bundle,
    parse_fatbin,
    read_cubin,
    read_hsaco,
)

MOCKS = Path(__file__).parent / "mocks"
X86, ARM = "x86_64", "aarch64"
FATBIN = build_fatbin(*(build_fatbin_entry(sm, read_cubin(sm)) for sm in (80, 90, 120)))
BUNDLE = build_hip_bundle({gpu: read_hsaco(gpu) for gpu in ("gfx906", "gfx90a", "gfx942", "gfx1100")})
ALL_TARGETS = "sm_80 sm_90 sm_120 gfx906 gfx90a gfx942 gfx1100"
START = "__attribute__((constructor)) static void start(void) { %s; }\n"
# Every kind of file that can be relinked, with its machine and its linker options.
KINDS = {
    "ld": (X86, "-shared -fPIC"),
    "ld-relr-now": (X86, "-shared -fPIC -Wl,-z,pack-relative-relocs,-z,now,--hash-style=both"),
    "ld-one-text-segment": (X86, "-shared -fPIC -Wl,-z,noseparate-code,-z,max-page-size=65536"),
    "ld-huge-pages": (X86, "-shared -fPIC -Wl,-z,noseparate-code,-z,max-page-size=0x200000"),
    "ld-no-init": (X86, "-shared -fPIC -nostartfiles"),
    "gold": (X86, "-shared -fPIC -fuse-ld=gold"),
    "lld": (X86, "-shared -fPIC -fuse-ld=lld-22"),
    "lld-relr-no-init": (X86, "-shared -fPIC -nostartfiles -fuse-ld=lld-22 -Wl,-z,pack-relative-relocs"),
    "ld-pie": (X86, "-pie -fPIE"),
    "ld-program": (X86, "-no-pie -fno-pic"),
    "gold-program": (X86, "-no-pie -fno-pic -fuse-ld=gold"),
    "lld-pie": (X86, "-pie -fPIE -fuse-ld=lld-22"),
    "arm-ld": (ARM, "-shared -fPIC"),
    "arm-lld": (ARM, "-shared -fPIC -fuse-ld=lld-22"),
    "arm-guarded-branches": (ARM, "-shared -fPIC -nostartfiles -mbranch-protection=standard"),
    "arm-program": (ARM, "-no-pie -fno-pic"),
}
_SOURCE = """
struct wrapper { unsigned magic, version; const char *container; const char *const *prelinked; };
void **__cudaRegisterFatBinary(const struct wrapper *), **__hipRegisterFatBinary(const struct wrapper *);
void print_container(const char *);
#define CONTAINER(name, section, alignment) extern const char name[] __attribute__((visibility("hidden"))); \\
    __asm__(".pushsection " section ",\\"a\\"; .balign " #alignment "; " \\
            #name ": .incbin \\"" #name "\\"; .popsection");
#define WRAPPER(name, section_name, magic, ...) \\
    static const struct wrapper name##_wrapper __attribute__((section(section_name), used)) = {magic, __VA_ARGS__}; \\
    __attribute__((constructor)) static void name##_start(void) { \\
        (magic == 0x466243B1 ? __cudaRegisterFatBinary : __hipRegisterFatBinary)(&name##_wrapper); \\
    }
#define FATBIN(name) CONTAINER(name, ".nv_fatbin", 8) WRAPPER(name, ".nvFatBinSegment", 0x466243B1, 1, name)
#define BUNDLE(name) CONTAINER(name, ".hip_fatbin", 4096) WRAPPER(name, ".hipFatBinSegment", 0x48495046, 1, name)
char zeros[5000];
__attribute__((destructor)) static void stop(void) { zeros[0] = 1; }
int answer(void) { return 42 + zeros[4999]; }
int main(void) { return answer() - 42; }
"""


class Hosts:
    """Builds and runs x86-64 and AArch64 files. `tool` is the fixture of that name."""

    def __init__(self, tool, directory):
        self.tool, self.directory = tool, directory

    def compile(self, machine, source, output, *options):
        output.parent.mkdir(parents=True, exist_ok=True)
        self.tool("clang-22", f"--target={machine}-linux-gnu", "-O1", source, *options, "-o", output, cwd=output.parent)
        return output

    def build_mock(self, machine, source, name, *options):
        """Compile the mock `source` as `name`, once per test session."""
        path = self.directory / machine / name
        is_library = ["-shared", "-fPIC"] * (".so" in name)
        return path if path.exists() else self.compile(machine, MOCKS / source, path, *is_library, *options)

    def get_runtime_options(self, machine=X86):
        directory = self.build_mock(machine, "runtime.c", "libruntime.so").parent
        return [f"-L{directory}", "-lruntime", f"-Wl,-rpath,{directory}"]

    def build(self, path, containers, kind="ld", *options, source=None):
        """Link `containers` as `unit0`, `unit1` and so on. Unless `source` is given, a constructor registers each."""
        machine, link_options = KINDS[kind]
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = []
        for index, container in enumerate(containers):
            (path.parent / f"unit{index}").write_bytes(container)
            lines.append(f"{'FATBIN' if container[0] == 0x50 else 'BUNDLE'}(unit{index})")
        (path.parent / "host.c").write_text(_SOURCE + (source or "\n".join(lines)))
        options = [*link_options.split(), "-Wl,--build-id", *options, *self.get_runtime_options(machine)]
        return self.compile(machine, "host.c", path, *options)

    def run(self, path, *arguments, runner="load.c", **variables):
        """Load the library or run the program at `path`, with `variables` in its environment."""
        data = path.read_bytes()
        machine = ARM if data[18] == 183 else X86
        command = [path] if b"/ld-linux" in data else [self.build_mock(machine, runner, runner[:-2]), path, *arguments]
        if machine == ARM:
            self.tool("qemu-aarch64", "--version")
            command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", *command]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MULTIDIFF_")}
        overrides = {"MULTIDIFF_CACHE_DIR": self.directory / "cache", **variables}
        environment = {name: str(value) for name, value in {**inherited, **overrides}.items() if value is not None}
        return subprocess.run(command, capture_output=True, env=environment, check=True, timeout=60)

    def get_registered_code(self, path, *arguments, **variables):
        """Return the code in each container that is registered with the runtime. Standard error must be empty."""
        process = self.run(path, *arguments, **variables)
        assert not process.stderr, process.stderr
        return [extract_code(container) for container in parse_printed_containers(process.stdout)]

    def iter_edited_copies(self, path, extra_search_path="$ORIGIN"):
        """Yield copies of `path` after each tool that packagers run, and after several in sequence."""
        strip = "aarch64-linux-gnu-strip" if path.read_bytes()[18] == 183 else "strip"
        search_path = (
            f"$ORIGIN/long/enough/to/move/the/table:{extra_search_path}:{self.directory / X86}:{self.directory / ARM}"
        )
        patchelf, add_needed = ["patchelf", "--set-rpath", search_path], ["patchelf", "--add-needed", "libm.so.6"]
        for index, commands in enumerate(
            [[[strip]], [["llvm-strip-22"]], [add_needed, patchelf], [[strip], patchelf, add_needed]]
        ):
            copy = Path(shutil.copy(path, path.with_name(f"edited{index}-{path.name}")))
            for command in commands:
                self.tool(*command, copy)
            yield copy

    def read_interface(self, path):
        """Return the properties of `path` that other files and tools depend on."""
        dynamic = re.findall(r"\((?:NEEDED|SONAME|RUNPATH|RPATH)\).*", self.tool("readelf", "-dW", path))
        alignments = [
            int(alignment, 16) for alignment in re.findall(r"LOAD .* (0x\w+)\n", self.tool("readelf", "-lW", path))
        ]
        without_sections = path.with_name("without-sections")
        first_page = path.read_bytes()[:4096]
        without_sections.write_bytes(first_page[:40] + bytes(8) + first_page[48:60] + bytes(4) + first_page[64:])
        return {
            "dynamic": dynamic,
            "symbols": self.tool("readelf", "--dyn-syms", "-W", path),
            "largest page": min(*alignments, 1 << 16 if first_page[18] == 183 else 1 << 12),
            "first alignment": alignments[0],
            "build ID in the first page": re.findall(
                r"Build ID: \w+", self.tool("llvm-readelf-22", "-n", without_sections)
            ),
        }


def parse_printed_containers(output):
    position = 0
    while position < len(output):
        (size,) = struct.unpack_from("<Q", output, position)
        position += 8 + size
        yield output[position - size : position]


def extract_code(container):
    """Return the target and the decompressed code of each entry of `container`."""
    if not any(container):
        return []
    if container[0] == 0x50:
        return [(f"sm_{capability}", code.rstrip(b"\0")) for capability, _, code in parse_fatbin(container)]
    return [(name.rpartition("--")[2], code.rstrip(b"\0")) for name, code in parse_bundle(container).items() if code]


def select_code(targets, containers):
    """Return the expected result of `Hosts.get_registered_code` if only `targets` are selected in `containers`."""
    return [[entry for entry in extract_code(container) if entry[0] in targets.split()] for container in containers]
