"""Tests `inspect --estimate` against the results of `pack`."""

import json
import random

import pytest

import multidiff
from multidiff.inspection.estimation import sampling
from multidiff.inspection.estimation.device_code import SourceContainer
from multidiff.runtime.containers.model import Container, ContainerKind, Entry
from multidiff.runtime.limits import MIB
from tests.builders import LZ4, build_fatbin, build_fatbin_entry, read_tree, write_tree
from tests.wheels import make_wheel


def build_fatbins(seed, count=24):
    """Return fatbins that differ from each other, and whose entries differ from each other in a few bytes."""
    rng, fatbins = random.Random(seed), []
    for _ in range(count):
        code = bytes(rng.choices(range(64), k=20_000))
        fatbins.append(build_fatbin(*(build_fatbin_entry(sm, b"%d" % sm + code, flags=LZ4) for sm in (70, 80, 86, 90))))
    return fatbins


@pytest.fixture(scope="module")
def libraries(hosts, tmp_path_factory):
    """Two libraries with the same device code, which a store deduplicates."""
    directory = tmp_path_factory.mktemp("libraries")
    return {f"demo/{name}": hosts.build(directory / name, build_fatbins(0)).read_bytes() for name in ("a.so", "b.so")}


@pytest.mark.parametrize("kind", ["library", "directory", "wheel"])
def test_estimate_from_sample_matches_packed_size(libraries, tmp_path, monkeypatch, kind):
    directory = write_tree(tmp_path / "in", libraries)
    wheel = make_wheel(tmp_path / "demo-1.0-py3-none-any.whl", libraries)
    path = {"library": directory / "demo/a.so", "directory": directory, "wheel": wheel}[kind]
    monkeypatch.setattr(sampling, "_MIN_SAMPLE_SIZE", MIB // 3)
    estimate = multidiff.inspect(path, estimate=True).estimate
    result = multidiff.pack(path, directory=tmp_path / "out")
    assert bool(result.added) == (kind == "wheel")
    assert estimate.original == result.original_size > 1.4 * result.size
    assert estimate.packed == pytest.approx(result.size, rel=0.2)
    assert estimate.cpu_seconds >= estimate.repack_cpu_seconds and read_tree(directory) == libraries


def test_estimate_is_printed_only_on_request(cli, libraries, tmp_path):
    write_tree(tmp_path, libraries | {"notes": b"text"})
    assert json.loads(cli("inspect", "demo/a.so", "--json").stdout)["estimate"] is None
    assert json.loads(cli("inspect", "notes", "--estimate", "--json").stdout)["estimate"]["packed"] == 4
    assert b"Estimate: pack turns " in cli("inspect", "demo/a.so", "--estimate").stdout


@pytest.mark.parametrize("entry_sizes", [[[MIB] * 8] * 200, [[4 * MIB] * 100], [[9 * MIB] * 10] * 9 + [[999]] * 500])
def test_sample_is_a_bounded_fraction_of_large_input(entry_sizes):
    sources = []
    for sizes in entry_sizes:
        entries = [Entry(index * size, size, size, "sm_90", "cubin") for index, size in enumerate(sizes)]
        container = Container(ContainerKind.FATBIN, 0, sum(sizes), sum(sizes), entries)
        sources.append(SourceContainer(None, container, container.slots))
    sample_size = sum(source.code_size for source in sampling.select_sample(sources))
    assert 0.03 < sample_size / sum(map(sum, entry_sizes)) < 0.1


def test_progress_is_monotonic_and_completes_last(libraries, tmp_path):
    fractions = []
    wheel = make_wheel(tmp_path / "demo-1.0-py3-none-any.whl", libraries)
    multidiff.inspect(wheel, estimate=True, threads=1, progress=lambda done, total: fractions.append(done / total))
    assert fractions == sorted(fractions) and fractions[-1] == 1 and len(set(fractions)) > 20
    assert fractions.count(1) < len(fractions) / 10
