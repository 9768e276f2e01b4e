"""The fuzz targets that rewrite damaged libraries. An input may be rejected, but an accepted one must round-trip."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import multidiff
from multidiff.encoding.scan.container_search import find_containers
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.packing.host import Unpackable
from multidiff.packing.libraries.member import StoreLink, can_use_store, write_member
from multidiff.packing.manifest.writer import build_library_spec
from multidiff.runtime import stores
from multidiff.runtime.errors import Malformed
from multidiff.runtime.files import warming
from multidiff.runtime.hosts.edits import AssembledContainer
from multidiff.runtime.hosts.growth import find_growable_offsets
from multidiff.runtime.hosts.placement import place_containers
from multidiff.runtime.reader import Reader
from scripts.fuzzing import samples
from scripts.fuzzing.cases import Case
from scripts.fuzzing.samples import Sample
from tests.builders import write_tree

_load_sample = functools.cache(Sample.from_path)
_STORE_MEMBER_KINDS = ("ld", "ld-relr-now", "ld-one-text-segment", "gold", "lld", "arm-ld", "arm-lld")
_PACKED_KINDS = ("ld", "ld-no-init", "lld-relr-no-init", "gold-program", "dll-with-symbols", "program")


def run_operation(operation: Callable[..., object], *arguments: object) -> str:
    """Return a label for the outcome. An OutputError is a fault: it means that the output exceeded the size limit."""
    name = operation.__name__.strip("_")
    try:
        return f"{name}: {'skipped' if operation(*arguments) is False else 'done'}"
    except multidiff.OutputError:
        raise
    except (multidiff.MultidiffError, Unpackable):
        return f"{name}: refused"


@contextmanager
def write_guarded_input(path: Path, data: bytes) -> Iterator[Path]:
    path.write_bytes(data)
    yield path
    assert path.read_bytes() == data, f"the input {path} was modified"


def _assert_round_trip(packed: Path, source: Path) -> None:
    try:
        with multidiff.open(packed) as archive:
            assert archive.read("library") == source.read_bytes(), f"{packed} does not restore {source}"
    except multidiff.MultidiffError as error:
        raise AssertionError(f"the packed file {packed} cannot be read") from error


def _link_library(source: Path, case: Case) -> bool:
    try:
        output = samples.force_pack(source, source.parent)
    except Malformed:
        return False
    _assert_round_trip(output, source)
    return True


def _join_store(source: Path, case: Case) -> bool:
    """Write `source` as a store member. Writing a member checks the round trip."""
    member, archive = samples.load_packable(source, source.with_name("member")), source.with_name("archive")
    if not can_use_store(member):
        return False
    samples.write_archive(member, archive)
    try:
        with Reader(archive) as reader:
            planned = build_library_spec("library", member.host, reader.index, 0)
        write_member(member, planned, 0, StoreLink("0" * stores.KEY_DIGITS, "libs", 1 << 20), member.library.output)
    except Malformed:
        return False
    return True


def _thin_library(source: Path, case: Case) -> bool:
    gpus = case.rng.choice(samples.GPUS[:-1])
    result = multidiff.thin(source, source.with_name("thin"), arch=gpus, allow_missing=True, threads=1)
    is_skipped = result.libraries[0].reason is not None
    assert not is_skipped or result.path.read_bytes() == source.read_bytes(), (
        f"the copy of the skipped file {source} differs"
    )
    return not is_skipped


def _grow_containers(source: Path, case: Case) -> bool:
    """Enlarge the containers, as `extract` does when recompressed code exceeds the vendor's compressed size."""
    data, copy = memoryview(source.read_bytes()), source.with_name("grown")
    with ForeignReader() as mach_o_reader:
        containers = find_containers(data, mach_o_reader)
    offsets = find_growable_offsets(data, containers)
    enlarged = {
        container.offset: AssembledContainer([bytes(data[container.offset : container.byte_range.end]), bytes(5000)])
        for container in containers
        if container.offset in offsets
    }
    if enlarged:
        copy.write_bytes(data)
        try:
            place_containers(copy, containers, enlarged)
        except Malformed:
            return False
    return bool(enlarged)


def _pack_library(source: Path, case: Case) -> bool:
    """The samples are too small to shrink, so this exercises only the size estimate and the report."""
    multidiff.inspect(source)
    return not multidiff.pack(source, source.with_name("packed"), effort="fast", threads=1).libraries[0].reason


def _rewrite_sample(
    case: Case, directory: Path, kinds: list[str], operations: tuple[Callable[..., object], ...]
) -> str:
    operation = case.rng.choice(operations)
    kind = case.rng.choice(_STORE_MEMBER_KINDS if operation is _join_store else kinds)
    sample = _load_sample(
        samples.build_with_unmovable_container(kind) if case.rng.random() < 0.4 else samples.build_original(kind)
    )
    with write_guarded_input(directory / "library", case.apply_edits(*sample)) as source:
        return run_operation(operation, source, case)


def fuzz_elf(case: Case, directory: Path) -> str:
    return _rewrite_sample(
        case,
        directory,
        samples.ELF_KINDS,
        (
            _link_library,
            _link_library,
            _link_library,
            _join_store,
            _join_store,
            _thin_library,
            _thin_library,
            _grow_containers,
            _grow_containers,
            _pack_library,
        ),
    )


def fuzz_pe(case: Case, directory: Path) -> str:
    return _rewrite_sample(
        case,
        directory,
        samples.PE_KINDS,
        (
            _link_library,
            _link_library,
            _link_library,
            _thin_library,
            _thin_library,
            _grow_containers,
            _grow_containers,
            _pack_library,
        ),
    )


@functools.cache
def _get_edited_copies(kind: str) -> list[Path]:
    return (
        list(samples.get_linux_hosts().iter_edited_copies(samples.build_packed(kind)))
        if kind in samples.ELF_KINDS
        else []
    )


def _read_original(path: Path, original: Path) -> None:
    with multidiff.open(path) as archive:
        name = next(member.name for member in archive.members if not member.container)
        assert archive.read(name) == original.read_bytes(), f"{path} does not restore {original}"
        archive.verify(threads=1)


def _extract_repacked(path: Path, original: Path) -> None:
    with multidiff.open(path) as archive:
        archive.extract(path.with_name("out"), repack=True, threads=1)


def _extract_thin(path: Path, original: Path) -> None:
    with multidiff.open(path) as archive:
        archive.extract(path.with_name("out"), "9.0", allow_missing=True, threads=1)


def _warm_cache(path: Path, original: Path) -> None:
    list(warming.warm_path(path, warming.WarmRequest(["sm_90"], "", 1)))


def _inspect_input(path: Path, original: Path) -> None:
    multidiff.inspect(path)


def fuzz_packed(case: Case, directory: Path) -> str:
    """Damage a packed file, which strip or patchelf may have edited, or a store or one of its members."""
    rng = case.rng
    if rng.random() < 0.3:
        files, kind = samples.build_store(), "gold"
        write_tree(directory, {relative_path: path.read_bytes() for relative_path, path in files.items()})
        damaged_name, input_name = (rng.choice([kind, list(files)[-1]]) for _ in range(2))
        valid_path = files[damaged_name]
    else:
        kind, damaged_name, input_name = rng.choice(_PACKED_KINDS), "packed", "packed"
        valid_path = rng.choice([samples.build_packed(kind)] * 4 + _get_edited_copies(kind))
    operation = rng.choice(
        (
            _read_original,
            _extract_repacked,
            _extract_repacked,
            _extract_thin,
            _extract_thin,
            _warm_cache,
            _inspect_input,
        )
    )
    with write_guarded_input(directory / damaged_name, case.apply_edits(*_load_sample(valid_path))):
        return run_operation(operation, directory / input_name, samples.build_original(kind))
