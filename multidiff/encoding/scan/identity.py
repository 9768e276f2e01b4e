"""Identifies a file's format and target from its header."""

import re
from dataclasses import dataclass, replace

from multidiff.encoding.scan import bitcode, foreign
from multidiff.runtime.formats import ar, elf
from multidiff.runtime.targets import amd

_MACHINES = {3: "x86", 20: "ppc", 21: "ppc64", 22: "s390x", 40: "arm", 43: "sparc64", 62: "x86_64", 183: "aarch64"}
_MACHINES |= {243: "riscv64", 258: "loongarch64"}
_GPU_TRIPLES = ("amdgcn", "r600", "nvptx", "nvptx64")
_PTX_HEADER_SIZE = 1 << 16
_PTX_HEADER = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|//[^\r\n]*|/\*.*?\*/)*+\.version\s+[\d.]+(?:\s|//[^\r\n]*|/\*.*?\*/)*+"
    rb"\.target\s+(?:sm|compute)_(\d{2,3}[af]?)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Identity:
    suffix: str = "bin"
    """The usual file extension of the format."""
    target: str | None = None
    """The GPU, or the `target-cpu` of CPU bitcode."""
    triple: str | None = None
    """The first field of the triple. Set only for GPU bitcode."""
    machine: str | None = None
    """The CPU architecture. Set only for CPU code."""

    @property
    def is_gpu_code(self) -> bool:
        return not self.machine and bool(self.target or self.triple)


def identify_file(data: memoryview) -> Identity:
    if members := ar.parse_members(data):
        identities = [identity for member in members if (identity := _identify_image(data, member)) != Identity()]
        if (
            len(
                {
                    (member_identity.target, member_identity.triple, member_identity.machine)
                    for member_identity in identities
                }
            )
            != 1
        ):
            return Identity()
        return replace(identities[0], suffix="a")
    return _identify_object(data)


def read_ptx_target(data: memoryview) -> str | None:
    match = _PTX_HEADER.match(bytes(data[:_PTX_HEADER_SIZE]))
    return f"compute_{match[1].decode()}" if match else None


def _identify_image(data: memoryview, member: ar.ArMember) -> Identity:
    return _identify_object(data[member.contents.start : member.contents.end])


def _identify_object(data: memoryview) -> Identity:
    if image := elf.parse(data):
        if image.machine == elf.EM_AMDGPU:
            return Identity("hsaco", read_amdgpu_target(image))
        if image.machine == elf.EM_CUDA:
            return Identity("cubin", read_cubin_target(image))
        machine = _MACHINES.get(image.machine, f"machine{image.machine}")
        return Identity("o", machine="ppc64le" if machine == "ppc64" and image.is_elf64_le else machine)
    if bitcode.is_bitcode(data):
        return _identify_bitcode(data)
    if foreign_machine := foreign.detect_machine(data):
        return Identity("o", machine=foreign_machine)
    target = read_ptx_target(data)
    return Identity("ptx", target) if target else Identity()


def _identify_bitcode(data: memoryview) -> Identity:
    from multidiff.encoding.codecs.bitcode.target import read_target

    triple, processor = read_target(data)
    architecture = triple.partition("-")[0] or None
    if architecture in _GPU_TRIPLES:
        return Identity("bc", processor, triple=architecture)
    return Identity("bc", processor if architecture else None, machine=architecture)


def read_amdgpu_target(image: elf.Elf) -> str:
    processor = amd.PROCESSOR_OF_MACHINE.get(image.flags & 0xFF)
    if not processor:
        notes = b"".join(image.read_section(section) for section in image.find_sections(".note"))
        match = re.search(rb"amdhsa--(%b)" % amd.PROCESSOR_PATTERN.encode(), notes)
        processor = match[1].decode() if match else f"{amd.UNNAMED_PREFIX}{image.flags & 0xFF:02x}"
    has_feature_settings = image.data[8] >= 2
    if has_feature_settings:
        signs = {"sramecc": "  -+"[(image.flags >> 10) & 3], "xnack": "  -+"[(image.flags >> 8) & 3]}
    else:
        signs = {"sramecc": " +"[(image.flags >> 9) & 1], "xnack": " +"[(image.flags >> 8) & 1]}
    return processor + "".join(f":{feature}{sign}" for feature, sign in signs.items() if sign != " ")


def read_cubin_capability(image: elf.Elf) -> int:
    return (image.flags >> 8) & 0xFF if image.data[8] >= 8 else image.flags & 0xFF


def read_cubin_target(image: elf.Elf) -> str:
    capability = read_cubin_capability(image)
    notes = b"".join(image.read_section(section) for section in image.find_sections(".note.nv.tkinfo"))
    if match := re.search(rb"-arch sm_%d([af])" % capability, notes):
        return f"sm_{capability}{match[1].decode()}"
    compatibility = b"".join(image.read_section(section) for section in image.find_sections(".nv.compat"))
    # CUDA 12 marks `a` code with a flag, whose bit changed in ABI 8. CUDA 13 marks it with a record in `.nv.compat`.
    is_specific = image.flags & (0x8 if image.data[8] >= 8 else 0x800) or compatibility.startswith(b"\x02\x09\x01\x00")
    return f"sm_{capability}{'a' if is_specific else ''}"
