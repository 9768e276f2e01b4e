"""The kinds of build that the differential test packs: one row for each."""

from typing import NamedTuple


class BuildKind(NamedTuple):
    runtime: str
    compile_options: str = ""
    link_options: str = ""
    form: str = "library"
    """Selects the link step in builds.py."""
    uses_clang: bool = False
    """Whether clang compiles CUDA code in place of nvcc."""
    is_deferred: bool = True
    """Whether loading the packed build must rebuild nothing."""
    table_length: int = 40_000

    @property
    def is_hip(self):
        return self.runtime.startswith("hip")

    @property
    def has_shared_runtime(self):
        return not self.runtime.endswith("-static")

    @property
    def is_library(self):
        return self.form != "program"


_LLVM = "/usr/lib/llvm-22"
# With --coverage at the link step, clang would instrument the device code too.
_PROFILE_RUNTIME = f"-L{_LLVM}/lib/clang/22/lib/linux -lclang_rt.profile-x86_64"
_RDC = "-rdc=true"
_HIP_RDC = "-fgpu-rdc"
_NEW_DRIVER = "--offload-new-driver"
_OLD_DRIVER = "--no-offload-new-driver"
_TILE = "-enable-tile -std=c++20 -DTILE"
_BIND_NOW = "-Xlinker -z -Xlinker now -Xlinker -z -Xlinker relro"
_VERSION_SCRIPT = "-Xlinker --version-script=exports.map"

KINDS = {
    "cuda11": BuildKind("cuda11"),
    "cuda12": BuildKind("cuda12"),
    "cuda12-static": BuildKind("cuda12-static"),
    "cuda13": BuildKind("cuda13"),
    "cuda13-static": BuildKind("cuda13-static"),
    "cuda135": BuildKind("cuda135"),
    "cuda135-static": BuildKind("cuda135-static"),
    "cuda135-tile": BuildKind("cuda135", _TILE),
    "cuda135-static-tile": BuildKind("cuda135-static", _TILE),
    "cuda12-rdc": BuildKind("cuda12", _RDC),
    "cuda12-static-rdc": BuildKind("cuda12-static", _RDC),
    "cuda12-separate-device-link": BuildKind("cuda12", _RDC, form="separate device link"),
    "cuda13-compressed": BuildKind("cuda13", "-Xfatbin -compress-all"),
    "cuda13-coverage": BuildKind("cuda13", "-Xcompiler --coverage,-O0", "-lgcov"),
    "cuda13-O0": BuildKind("cuda13", "-Xcompiler -O0"),
    "cuda13-no-plt": BuildKind("cuda13", "-Xcompiler -fno-plt,-fcf-protection"),
    "cuda13-bind-now": BuildKind("cuda13", link_options=_BIND_NOW),
    "cuda13-gold": BuildKind("cuda13", link_options="-Xcompiler -fuse-ld=gold"),
    "cuda13-static-lld-bind-now": BuildKind(
        "cuda13-static", link_options=f"-Xcompiler -fuse-ld=lld,-B{_LLVM}/bin {_BIND_NOW}"
    ),
    "cuda13-static-symbolic": BuildKind("cuda13-static", link_options="-Xlinker -Bsymbolic -Xlinker --gc-sections"),
    "cuda13-static-stripped": BuildKind("cuda13-static", link_options=f"-Xlinker -s {_VERSION_SCRIPT}"),
    "cuda12-wrap": BuildKind("cuda12", form="wrapped registration", is_deferred=False),
    "cuda12-static-wrap": BuildKind("cuda12-static", form="wrapped registration", is_deferred=False),
    "cuda12-stubs": BuildKind("cuda12", form="stubbed runtime", is_deferred=False),
    "cuda12-store": BuildKind("cuda12", form="store member"),
    "cuda13-static-store": BuildKind("cuda13-static", form="store member"),
    "cuda12-program": BuildKind("cuda12", form="program"),
    "cuda13-static-program-no-pie": BuildKind("cuda13-static", link_options="-Xcompiler -no-pie", form="program"),
    "clang-cuda-old-driver": BuildKind("cuda135", _OLD_DRIVER, uses_clang=True),
    "clang-cuda-new-driver": BuildKind("cuda135", _NEW_DRIVER, uses_clang=True),
    "hip5": BuildKind("hip5"),
    "hip6": BuildKind("hip6"),
    "hip6-O0": BuildKind("hip6", "-Xarch_host -O0"),
    "hip6-coverage": BuildKind("hip6", "-Xarch_host --coverage", _PROFILE_RUNTIME),
    # A compressed bundle holds its table once for all targets, so the table must be larger.
    "hip6-compressed": BuildKind("hip6", "--offload-compress", table_length=150_000),
    "hip6-lto-lld": BuildKind("hip6", "-flto", "-fuse-ld=lld"),
    "hip6-no-plt-stripped": BuildKind("hip6", "-fno-plt", f"-s {_BIND_NOW} {_VERSION_SCRIPT}"),
    "hip6-rdc-old-driver": BuildKind("hip6", f"{_HIP_RDC} {_OLD_DRIVER}"),
    "hip6-rdc-new-driver": BuildKind("hip6", f"{_HIP_RDC} {_NEW_DRIVER}"),
    "hip6-wrap": BuildKind("hip6", form="wrapped registration", is_deferred=False),
    "hip6-store": BuildKind("hip6", form="store member"),
    "hip6-program": BuildKind("hip6", form="program"),
}
