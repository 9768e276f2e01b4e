"""The registry of container formats.

Each format is a module with `ALIGNMENT` and `rebuild(metadata, payloads, strong) -> list[Part]`. A format
with a magic number also has `MAGIC` and `parse(data, offset) -> Container`, which raises Malformed for other
data.
"""

from types import ModuleType

from . import bundle, bundle_section, compressed_bundle, fatbin, kpack, offload_binary, universal
from .model import ContainerKind

CONTAINERS: dict[ContainerKind, ModuleType] = {
    ContainerKind.BUNDLE: bundle,
    ContainerKind.COMPRESSED_BUNDLE: compressed_bundle,
    ContainerKind.BUNDLE_SECTION: bundle_section,
    ContainerKind.OFFLOAD_BINARIES: offload_binary,
    ContainerKind.FATBIN: fatbin,
    ContainerKind.KPACK: kpack,
    ContainerKind.UNIVERSAL: universal,
}
MAGICS = tuple(module.MAGIC for module in CONTAINERS.values() if hasattr(module, "MAGIC"))
