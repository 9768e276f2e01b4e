"""Precomputes which entries each known GPU needs, by the rules of `--arch`, so that the stub contains no rules."""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import TypeAlias

import numpy as np

from multidiff.packing.manifest.specs import ContainerSpec
from multidiff.runtime.targets import amd, cuda_loader
from multidiff.runtime.targets.compatibility import Code, parse_code
from multidiff.runtime.targets.devices import list_known_devices, select_kept_entries
from multidiff.runtime.targets.names import Platform, Target, parse_target

FamilySignature: TypeAlias = tuple[tuple[str | None, str], ...]
"""The target and the suffix of each entry of a container."""


def get_family_signature(spec: ContainerSpec) -> FamilySignature:
    return tuple(
        (entry_spec.entry.target, entry_spec.entry.suffix) if entry_spec.entry else (None, "")
        for entry_spec in spec.entries
    )


def list_devices(families: Collection[FamilySignature]) -> list[str]:
    """Return every known GPU, plus each AMD feature setting that changes the selection in one of `families`."""
    devices = list(list_known_devices())
    families_with_features = [family for family in families if any(":" in (target or "") for target, _ in family)]
    for processor in amd.PROCESSORS if families_with_features else ():
        for name in _iter_feature_variants(processor):
            if any(
                _select_entries(family, name) != _select_entries(family, processor) for family in families_with_features
            ):
                devices.append(name)
    return devices


def build_selection_table(family: FamilySignature, devices: Collection[str], can_defer: bool) -> bytes:
    """Return a bitmap of the selected entries of `family` for each of `devices`, each padded to whole bytes.

    Unless the loader `can_defer`, it runs before the vendor's runtime, which may then ask for a device's fallback code.
    """
    flags = np.zeros((len(devices), len(family)), bool)
    for row, device in zip(flags, devices, strict=True):
        row[list(_select_entries(family, device))] = True
        if not can_defer:
            row |= [
                bool(target and _is_fallback(parse_code(Code(target, suffix)), device)) for target, suffix in family
            ]
    return np.packbits(flags, axis=1, bitorder="little").tobytes()


def _is_fallback(code: Target, device_name: str) -> bool:
    """Return whether the runtime may load `code` on the device because of something that happens after load time.

    CUDA_FORCE_PTX_JIT, HIP_FORCE_SPIRV_CODEOBJECT, ZLUDA and a newly attached GPU use code that is JIT-compiled.
    HSA_OVERRIDE_GFX_VERSION selects another GPU's code, which can run only within one generation.
    """
    device = parse_target(device_name)
    if code.platform != device.platform:
        return False
    if code.platform == Platform.NVIDIA:
        return code.processor != cuda_loader.CUBIN
    is_same_generation = amd.get_generation(code.processor) == amd.get_generation(device.processor)
    return is_same_generation or code.processor in amd.ANY_PROCESSOR


@functools.lru_cache(1 << 14)
def _select_entries(family: FamilySignature, device: str) -> frozenset[int]:
    """Return the indexes of the entries that `device` needs.

    Some builds of HIP fall back to a related GPU's code, so a GPU with no exact match gets the code of its whole
    generation.
    """
    selected, processor = set(select_kept_entries(family, device)), device.partition(":")[0]
    processors = [(target or "").partition(":")[0] for target, _ in family]
    if processor in amd.PROCESSORS and all(processors[index] != processor for index in selected):
        selected |= {
            index for index, name in enumerate(processors) if amd.get_generation(name) == amd.get_generation(processor)
        }
    return frozenset(selected)


def _iter_feature_variants(processor: str) -> Iterator[str]:
    for count in range(1, len(amd.FEATURES) + 1):
        for names in itertools.permutations(amd.FEATURES, count):
            for signs in itertools.product("+-", repeat=count):
                yield ":".join([processor, *map(str.__add__, names, signs)])
