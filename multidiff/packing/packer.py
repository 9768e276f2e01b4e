"""`pack`: writes libraries that rebuild their own device code when a program needs it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from multidiff.encoding.encoder import check_effort
from multidiff.encoding.scan.inputs import PathName
from multidiff.encoding.tuning import Effort
from multidiff.packing.batch import Batch, Library
from multidiff.packing.libraries.grouping import pack_libraries
from multidiff.packing.libraries.packed_library import is_packed
from multidiff.packing.libraries.preference import parse_preference
from multidiff.packing.outcomes import IS_STORE, Outcome, Packed
from multidiff.packing.settings import Settings
from multidiff.packing.sources import Sources, select_results
from multidiff.packing.target_filter import TargetFilter
from multidiff.packing.thinner import keep_unless_superseded, thin_libraries
from multidiff.packing.traversal.destinations import OutputOptions
from multidiff.packing.traversal.rewriting import rewrite_inputs
from multidiff.runtime.parallel import Progress, resolve_thread_count, split_into_stages
from multidiff.runtime.targets.request import Arch

# Packing takes about this many times as long as thinning.
_PACKING_WEIGHT = 30


def pack(
    source: Sources,
    output: PathName | None = None,
    *,
    directory: PathName | None = None,
    in_place: bool = False,
    arch: Arch = None,
    allow_missing: bool = False,
    self_contained: bool = False,
    shared_store: bool = False,
    prefer: Arch = None,
    repack: bool = False,
    drop_signatures: bool = False,
    effort: Effort = "default",
    threads: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Packed | Any:
    """Rewrite a library, program, wheel or directory so that each library rebuilds its own device code when needed.

    The result goes to `output`, into `directory` under the input's name, or `in_place`, and is checked before it is
    published. With `arch`, the code for other GPUs is dropped first, also from libraries that are packed already.
    A file that cannot be packed safely, or would not shrink, is left unchanged, and its outcome has the reason.
    Libraries may share a store in wheels and installed Python packages; with `shared_store` also elsewhere, and with
    `self_contained` nowhere. The GPU to `prefer` loads fastest. `repack` is faster, but `unpack` then gives only an
    equivalent library. A signed Windows file is left unchanged unless `drop_signatures`. A list of inputs gives a list
    of results.
    """
    if self_contained and shared_store:
        raise ValueError("self_contained=True and shared_store=True exclude each other")
    preferred = parse_preference(prefer)
    settings = Settings(
        effort, resolve_thread_count(threads), progress, self_contained, repack, preferred, drop_signatures
    )
    settings, destination = (
        settings._replace(shared_store=shared_store),
        OutputOptions(output, directory, in_place, force),
    )
    return select_results(source, pack_all(source, destination, settings, arch, allow_missing))


def pack_all(
    sources: Sources, destination: OutputOptions, settings: Settings, arch: Arch, allow_missing: bool
) -> list[Packed]:
    check_effort(settings.effort)
    if arch is None:
        return rewrite_inputs(sources, destination, pack_libraries, settings)
    target_filter = TargetFilter(arch, allow_missing)
    rewrite = functools.partial(_thin_and_pack, target_filter=target_filter)
    return rewrite_inputs(sources, destination, rewrite, settings, target_filter.check_all_devices_matched)


def _thin_and_pack(batch: Batch, settings: Settings, target_filter: TargetFilter) -> list[Outcome]:
    thinning, packing = split_into_stages(settings.progress, 1, _PACKING_WEIGHT)
    to_thin = [dataclasses.replace(library, output=library.output.with_suffix(".thin")) for library in batch.libraries]
    thin_batch = dataclasses.replace(batch, libraries=to_thin)
    thinned = thin_libraries(thin_batch, settings._replace(progress=thinning), target_filter)
    _discard_needless_unpacking(to_thin, thinned)
    to_pack = [library.with_source(thin.output) for library, thin in zip(batch.libraries, to_thin, strict=True)]
    packed = pack_libraries(dataclasses.replace(batch, libraries=to_pack), settings._replace(progress=packing))
    for library, thin in zip(to_pack, to_thin, strict=True):
        keep_unless_superseded(thin.output, library.output)
    return [
        before
        if before.reason == IS_STORE
        else dataclasses.replace(
            after, original_size=before.original_size, dropped_size=before.dropped_size, is_emptied=before.is_emptied
        )
        for before, after in zip(thinned, packed, strict=True)
    ]


def _discard_needless_unpacking(libraries: Sequence[Library], outcomes: Sequence[Outcome]) -> None:
    """Leave the packed libraries unchanged if none lost code. Otherwise all are packed again, to free their store."""
    packed = [pair for pair in zip(libraries, outcomes, strict=True) if is_packed(pair[0].source)]
    if not any(outcome.dropped_size for _, outcome in packed):
        for library, _ in packed:
            library.output.unlink(missing_ok=True)
