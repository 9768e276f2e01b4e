"""Stores: when `pack` writes one, loading its members, and reading them back."""

import hashlib
import json
import os
import random
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

import multidiff
from multidiff.packing.libraries import grouping
from multidiff.runtime import stores
from multidiff.runtime.formats import elf
from tests import bed
from tests.builders import ROOT, build_fatbin, build_fatbin_entry, read_cubin, read_tree, write_tree
from tests.golden.store import UNITS as GOLDEN_UNITS
from tests.hosts import ARM, BUNDLE, FATBIN, KINDS, X86, select_code
from tests.wheels import (
    WHEEL_NAME,
    add_wheel_metadata,
    assert_record_is_valid,
    install_with_pip_and_uv,
    make_wheel,
    read_wheel,
)

OLDER = build_fatbin(*(build_fatbin_entry(sm, read_cubin(sm)) for sm in (80, 90)))
UNITS = {"demo/a.so": [FATBIN, BUNDLE, OLDER], "demo/inner/a.so": [OLDER, FATBIN, FATBIN], "demo/z.so": [BUNDLE] * 2}
FIRST, SECOND, THIRD = UNITS
GPUS, TARGETS = "9.0,gfx90a", "sm_90 gfx90a"
MEMBER_KINDS = [kind for kind, (_, options) in KINDS.items() if "-shared" in options and "nostartfiles" not in options]


def build_libraries(hosts, directory, units=UNITS, kind="ld", *options):
    paths = {
        name: hosts.build(directory / "built" / name, containers, kind, *options) for name, containers in units.items()
    }
    return {name: path.read_bytes() for name, path in paths.items()}


def pack_tree(directory, files):
    original = write_tree(directory / "original", files)
    return multidiff.pack(original, directory / "packed", effort="fast", shared_store=True)


def get_store_path(result):
    (relative_path,) = result.added
    return result.path / relative_path


def list_members(result):
    return [outcome.name for outcome in result.libraries if outcome.store]


def assert_registers_expected_code(hosts, directory, names=UNITS):
    expected = select_code(TARGETS, [unit for name in names for unit in UNITS[name]])
    assert hosts.get_registered_code(*(directory / name for name in names), MULTIDIFF_ARCH=GPUS) == expected


def create_random_fatbin(seed, size=300_000):
    return build_fatbin(
        *(build_fatbin_entry(sm, read_cubin(sm) + random.Random(seed).randbytes(size)) for sm in (80, 90, 120))
    )


@pytest.fixture(scope="module")
def files(hosts, tmp_path_factory):
    return build_libraries(hosts, tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="module")
def shared(files, tmp_path_factory):
    result = pack_tree(tmp_path_factory.mktemp("shared"), files)
    assert list_members(result) == list(UNITS)
    return result


@pytest.fixture
def site(shared, tmp_path):
    """A copy of the packed directory that a test may change."""
    return Path(shutil.copytree(shared.path, tmp_path / "site"))


@pytest.mark.parametrize("kind", MEMBER_KINDS)
def test_members_behave_as_their_originals(hosts, tmp_path, kind, monkeypatch):
    # The padding of some kinds is many times their code.
    monkeypatch.setattr(grouping, "_MIN_SAVING", 0)
    files = build_libraries(hosts, tmp_path, UNITS, kind)
    result = pack_tree(tmp_path, files)
    assert list_members(result) == list(UNITS)
    assert_registers_expected_code(hosts, result.path)
    assert (
        hosts.run(result.path / FIRST, MULTIDIFF_ARCH="all").stdout == hosts.run(tmp_path / "original" / FIRST).stdout
    )
    for edited in hosts.iter_edited_copies(result.path / FIRST, "$ORIGIN/multidiff.libs"):
        assert hosts.get_registered_code(edited, MULTIDIFF_ARCH=GPUS) == select_code(TARGETS, UNITS[FIRST]), edited.name
    for name, data in files.items():
        with multidiff.open(result.path / name) as archive:
            assert archive.read(Path(name).name) == data


@pytest.mark.parametrize("kind", ["ld", "arm-ld"])
def test_the_store_may_be_stripped_and_patched(hosts, tmp_path, kind):
    files = build_libraries(hosts, tmp_path, UNITS, kind)
    result = pack_tree(tmp_path, files)
    for edited in list(hosts.iter_edited_copies(get_store_path(result))):
        edited.replace(get_store_path(result))
        assert_registers_expected_code(hosts, result.path)
        with multidiff.open(result.path / SECOND) as archive:
            assert archive.read() == files[SECOND]


def test_a_store_that_a_bundler_renames_and_moves_is_still_found(hosts, tool, cli, shared, site, tmp_path):
    old = site / shared.added[0]
    new = site / "other.libs" / old.name.replace(".so", "-0a1b2c3d.so")
    new.parent.mkdir()
    tool("patchelf", "--set-soname", new.name, old.rename(new))
    for name in UNITS:
        search_path = f"$ORIGIN/{os.path.relpath(new.parent, (site / name).parent)}:{hosts.directory / X86}"
        tool("patchelf", "--replace-needed", old.name, new.name, site / name)
        tool("patchelf", "--force-rpath", "--set-rpath", search_path, site / name)
        tool("patchelf", "--set-soname", "renamed-" + name.replace("/", "-"), site / name)
    assert_registers_expected_code(hosts, site)
    assert str(new.name) in tool("ldd", site / FIRST)
    cli("extract", site / SECOND, "--arch", "9.0", "-o", "thin.so")
    assert "multidiff-" not in tool("readelf", "-dW", "--dyn-syms", tmp_path / "thin.so")
    assert hosts.get_registered_code(tmp_path / "thin.so") == select_code("sm_90", UNITS[SECOND])


@pytest.mark.parametrize("linker", ["bfd", "gold", "lld-22"])
def test_a_member_can_be_linked_against(hosts, shared, tmp_path, linker):
    (tmp_path / "main.c").write_text("int answer(void); int main(void) { return answer() - 42; }")
    program = hosts.compile(X86, "main.c", tmp_path / "main", shared.path / THIRD, f"-fuse-ld={linker}")
    assert hosts.get_registered_code(program, MULTIDIFF_ARCH=GPUS) == select_code(TARGETS, UNITS[THIRD])


def test_two_stores_in_one_process_serve_their_own_members(hosts, files, shared, tmp_path):
    other = pack_tree(tmp_path, {"1.so": files[THIRD], "2.so": files[SECOND], "3.so": files[FIRST]})
    assert get_store_path(other).name != get_store_path(shared).name
    # If the stores' symbols were equal, the first store, in the global scope, would capture the other's members.
    received = hosts.get_registered_code(
        shared.path / FIRST, other.path / "1.so", MULTIDIFF_ARCH=GPUS, LD_PRELOAD=get_store_path(shared)
    )
    assert received == select_code(TARGETS, UNITS[FIRST] + UNITS[THIRD])
    shutil.copy(get_store_path(shared), get_store_path(other))
    with pytest.raises(subprocess.CalledProcessError) as failure:
        hosts.run(other.path / "1.so")
    assert b"undefined symbol: multidiff-" in failure.value.stderr
    with pytest.raises(multidiff.InputError, match="another file"):
        multidiff.open(other.path / "1.so")


def test_each_machine_has_its_own_store(hosts, files, tmp_path):
    for_arm = {f"{ARM}/{name}": data for name, data in build_libraries(hosts, tmp_path, UNITS, "arm-lld").items()}
    result = pack_tree(tmp_path, files | for_arm)
    assert len(result.added) == 2
    assert_registers_expected_code(hosts, result.path)
    assert_registers_expected_code(hosts, result.path / ARM)


def test_a_wheel_installs_with_its_store(cli, tool, hosts, files, tmp_path):
    copies = {f"demo/copy{index}.so": files[FIRST] for index in range(12)}
    wheel = make_wheel(tmp_path / WHEEL_NAME, {**files, **copies, "demo-1.0.data/platlib/apart.so": files[FIRST]})
    assert "added, with the device code of 15 files" in cli("pack", wheel, "-C", "dist", "--fast").stderr
    path = tmp_path / "dist" / wheel.name
    assert (
        multidiff.pack(wheel, tmp_path / "again.whl", effort="fast", threads=1).path.read_bytes() == path.read_bytes()
    )
    assert_record_is_valid(read_wheel(path))
    for directory in install_with_pip_and_uv(tool, path, tmp_path):
        assert_registers_expected_code(hosts, directory)
        assert hosts.run(directory / "apart.so", MULTIDIFF_ARCH="all").stdout == hosts.run(directory / FIRST).stdout
    before, after = multidiff.inspect([wheel]), multidiff.inspect([path], require="9.0")
    assert [(row.target, row.members, row.unpacked) for row in after.targets] == [
        (row.target, row.members, row.unpacked) for row in before.targets
    ]
    (store,) = (file for file in after.largest if "libmultidiff-" in file.name)
    assert store.size > store.device > 0 and not after.failures


def test_the_auditwheel_directory_is_used_if_all_members_search_it(hosts, tmp_path):
    units = {name: UNITS[name] for name in (FIRST, THIRD)} | {"demo/b.so": UNITS[SECOND]}
    result = pack_tree(tmp_path, build_libraries(hosts, tmp_path, units, "ld", "-Wl,-rpath,$ORIGIN/../demo.libs"))
    assert get_store_path(result).parent == result.path / "demo.libs"
    assert_registers_expected_code(hosts, result.path, [FIRST, THIRD])


def test_files_that_cannot_find_a_store_are_self_contained(hosts, files, tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "_MIN_SAVING", 0)
    large = [FATBIN] * 8
    ineligible = build_libraries(hosts, tmp_path, {"linked.so": large})
    ineligible |= build_libraries(hosts, tmp_path, {"program": large}, "ld-pie") | build_libraries(
        hosts, tmp_path, {"bare.so": large}, "ld-no-init"
    )
    root = write_tree(tmp_path / "original", files | ineligible)
    (root / "demo" / "far.so").symlink_to("../linked.so")
    (root / "demo" / "near.so").symlink_to("a.so")
    result = multidiff.pack(root, tmp_path / "packed", effort="fast", shared_store=True)
    assert list_members(result) == list(UNITS) and not any(outcome.reason for outcome in result.libraries)
    assert hosts.get_registered_code(result.path / "demo/far.so", MULTIDIFF_ARCH="9.0") == select_code("sm_90", large)
    assert hosts.get_registered_code(result.path / "demo/near.so", MULTIDIFF_ARCH=GPUS) == select_code(
        TARGETS, UNITS[FIRST]
    )


@pytest.mark.parametrize("name", ["/demo/a.so", "../a.so", "demo/./a.so", "demo//a.so"])
def test_a_library_with_an_unnormalized_path_is_self_contained(files, tmp_path, name):
    wheel = make_wheel(
        tmp_path / WHEEL_NAME, {name: files[FIRST]} | {f"demo/{index}.so": files[FIRST] for index in range(12)}
    )
    members = list_members(multidiff.pack(wheel, in_place=True, effort="fast"))
    assert len(members) == 12 and name not in members


def test_libraries_that_are_installed_again_are_packed_again_in_place(files, tmp_path):
    site = write_tree(tmp_path, add_wheel_metadata(files))
    multidiff.pack(site, in_place=True, effort="fast")
    expected = read_tree(site)
    assert multidiff.pack(write_tree(site, files), in_place=True, effort="fast").added
    assert read_tree(site) == expected
    assert_record_is_valid(expected)


def test_self_contained_adds_no_file(files, tmp_path):
    site = write_tree(tmp_path, add_wheel_metadata(files))
    assert not multidiff.pack(site, in_place=True, effort="fast", self_contained=True).added


def test_libraries_outside_python_packages_load_wherever_their_originals_did(hosts, tool, tmp_path):
    units = [FATBIN] * 8
    directory = write_tree(tmp_path / "lib", build_libraries(hosts, tmp_path, {"a.so": units, "b.so": units}))
    result = multidiff.pack(directory, in_place=True, effort="fast")
    assert [outcome.reason for outcome in result.libraries] == [None] * 2
    (tmp_path / "link.so").symlink_to(directory / "a.so")
    tool("patchelf", "--remove-rpath", directory / "b.so")
    runtime = hosts.build_mock(X86, "runtime.c", "libruntime.so")
    with (directory / "a.so").open("rb") as file:
        descriptor_path = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        for path in (tmp_path / "link.so", descriptor_path, directory / "b.so"):
            assert hosts.get_registered_code(path, MULTIDIFF_ARCH="9.0", LD_LIBRARY_PATH=runtime.parent) == select_code(
                "sm_90", units
            )


@pytest.mark.parametrize("seeds", [(1, 1, 1), (1, 2, 3)], ids=["similar", "unrelated"])
def test_a_store_is_tried_only_for_libraries_with_much_in_common(hosts, tmp_path, monkeypatch, seeds):
    attempts, write_store = [], grouping.write_store
    monkeypatch.setattr(grouping, "write_store", lambda *arguments: attempts.append(1) or write_store(*arguments))
    units = {f"{index}.so": [create_random_fatbin(seed, 2_500_000)] for index, seed in enumerate(seeds)}
    result = pack_tree(tmp_path, build_libraries(hosts, tmp_path, units))
    assert len(attempts) == len(result.added) == (len(set(seeds)) == 1)
    assert not any(outcome.reason for outcome in result.libraries)


def test_a_store_that_saves_less_than_estimated_is_discarded(hosts, tmp_path, monkeypatch):
    monkeypatch.setattr(grouping.SizeEstimator, "shared_size", 0)
    result = pack_tree(
        tmp_path,
        build_libraries(
            hosts, tmp_path, {f"{index}.so": [create_random_fatbin(index, 2_500_000)] for index in range(2)}
        ),
    )
    assert sorted(read_tree(result.path)) == ["0.so", "1.so"] and not any(
        outcome.reason for outcome in result.libraries
    )


def test_the_member_count_may_exceed_the_open_file_limit(cli, hosts, tmp_path):
    module = build_libraries(hosts, tmp_path, {"module.so": [OLDER]})["module.so"]
    wheel = make_wheel(tmp_path / WHEEL_NAME, {f"demo/{index}.so": module for index in range(150)})
    process = cli(
        "pack", wheel, "-C", "dist", "--fast", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    )
    assert "device code of 150 files" in process.stderr


def test_the_store_is_as_private_as_its_members(files, tmp_path):
    root = write_tree(tmp_path / "original", files)
    (root / FIRST).chmod(0o640)
    assert (
        get_store_path(multidiff.pack(root, in_place=True, effort="fast", shared_store=True)).stat().st_mode & 0o777
        == 0o750
    )


def test_a_member_reads_as_if_it_were_packed_alone(cli, files, shared, tmp_path):
    archive_path = multidiff.encode(write_tree(tmp_path, {"a.so": files[SECOND]}) / "a.so", tmp_path / "a.mdiff").path
    with multidiff.open(shared.path / SECOND) as archive, multidiff.open(archive_path) as expected:
        archive.verify()
        assert [member[:3] for member in archive.members] == [member[:3] for member in expected.members]
        assert archive.targets == expected.targets and 0 < sum(archive.costs.values()) < archive.size
        assert all(archive.read(member.name) == expected.read(member.name) for member in expected.members)
    assert json.loads(cli("list", shared.path / THIRD, "--json").stdout)["members"][0]["name"] == "z.so"
    assert [row.target for row in multidiff.inspect([shared.path / SECOND]).targets] == ["sm_80", "sm_90", "sm_120"]


def test_vendor_compressed_code_is_restored_from_any_member(hosts, tmp_path):
    files = build_libraries(
        hosts,
        tmp_path,
        {f"{index}.so": [OLDER, *GOLDEN_UNITS["b.so"][::step]] for index, step in enumerate((1, -1, 1))},
    )
    result = multidiff.pack(write_tree(tmp_path / "original", files), tmp_path / "packed", shared_store=True)
    assert list_members(result) == list(files)
    for name, data in files.items():
        with multidiff.open(result.path / name) as archive:
            archive.verify()
            assert archive.extract_file(tmp_path / name).path.read_bytes() == data


@pytest.mark.parametrize("edit", [None, "strip"])
def test_a_thin_library_needs_no_store(cli, tool, hosts, shared, site, tmp_path, edit):
    if edit:
        tool(edit, site / FIRST)
        assert "--arch or --repack" in cli("extract", site / FIRST, "-o", "whole.so", status=1).stderr
    cli("extract", site / FIRST, "--arch", GPUS, "-o", "thin.so")
    cli("extract", site / shared.added[0], "--arch", GPUS, "-C", "all")
    shutil.rmtree(site)
    assert hosts.get_registered_code(tmp_path / "thin.so") == select_code(TARGETS, UNITS[FIRST])
    assert_registers_expected_code(hosts, tmp_path / "all")


def test_the_store_reads_as_the_archive_of_all_its_members(cli, files, shared, site, tmp_path):
    store = site / shared.added[0]
    cli("extract", store, "-C", "all")
    assert read_tree(tmp_path / "all") == files
    (site / SECOND).unlink()
    shutil.copy(site / FIRST, site / THIRD)
    cli("verify", store)
    message = cli("extract", store, "-C", "some", status=1).stderr
    assert f"{SECOND}, {THIRD}: " in message and "only device code" in message
    assert read_tree(tmp_path / "some") == {FIRST: files[FIRST]}


def test_a_missing_store_is_named(cli, shared, site, tmp_path):
    store = (site / shared.added[0]).rename(tmp_path / get_store_path(shared).name)
    for command in (["list"], ["verify"], ["extract"], ["inspect"], ["cache", "--arch", "9.0", "--warm"]):
        assert f"{store.name}, which is missing" in cli(*command, site / FIRST, status=1).stderr
    cli("verify", site / FIRST, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    with pytest.raises(multidiff.InputError, match="only from the library's path"):
        multidiff.open((site / FIRST).read_bytes())


def test_extracting_never_overwrites_the_store(cli, shared, site):
    cli("extract", site / FIRST, "-f", "-o", site / shared.added[0], status=1)
    assert (site / shared.added[0]).read_bytes() == get_store_path(shared).read_bytes()


def test_a_damaged_store_gives_an_error_or_the_original(files, shared, site):
    data, rng = get_store_path(shared).read_bytes(), random.Random(0)
    image, refusals = elf.parse(memoryview(data)), 0
    for section in image.find_sections(".multidiff", stores.MEMBERS_SECTION, ".dynstr") * 12:
        damaged = bytearray(data)
        damaged[section.offset + int(section.size * rng.random() ** 6)] ^= rng.randrange(1, 256)
        (site / shared.added[0]).write_bytes(damaged)
        for path in (FIRST, shared.added[0]):
            try:
                with multidiff.open(site / path) as archive:
                    assert archive.read(FIRST if path != FIRST else None) == files[FIRST]
            except multidiff.MultidiffError:
                refusals += 1
    assert refusals


def test_packing_again_changes_nothing(shared, site):
    result = multidiff.pack(site, in_place=True)
    assert {outcome.reason for outcome in result.libraries} == {"it is packed already"}
    assert read_tree(site) == read_tree(shared.path)


@pytest.mark.parametrize("input_kind", ["member", "store", "directory"])
def test_the_cache_is_warmed_for_the_selected_members(cli, hosts, shared, tmp_path, input_kind):
    path = {"member": shared.path / SECOND, "store": get_store_path(shared), "directory": shared.path}[input_kind]
    variables = {"MULTIDIFF_CACHE_DIR": str(tmp_path / "cache"), "MULTIDIFF_ARCH": GPUS}
    assert cli("cache", "--warm", path, env=os.environ | variables).stderr.count("of code") == 1 + 2 * (
        input_kind == "directory"
    )
    for name in UNITS:
        messages = hosts.run(shared.path / name, MULTIDIFF_DEBUG=1, **variables).stderr
        assert (b"rebuilt" in messages) == (input_kind == "member" and name != SECOND)


def test_the_golden_store_still_loads_and_opens(hosts):
    runtime = hosts.build_mock(X86, "runtime.c", "libruntime.so")
    listings = sorted(ROOT.glob("tests/golden/store-*/originals.json"))
    assert listings
    for listing in listings:
        for name, digest in json.loads(listing.read_text()).items():
            path = listing.parent / name
            assert hosts.get_registered_code(path, MULTIDIFF_ARCH=GPUS, LD_PRELOAD=runtime) == select_code(
                TARGETS, GOLDEN_UNITS[name]
            )
            for source in (path, *listing.parent.glob("*/libmultidiff-*")):
                with multidiff.open(source) as archive:
                    archive.verify()
                    assert hashlib.sha256(archive.read(name)).hexdigest() == digest


LOAD_AND_UNLOAD_SCRIPT = """
import _ctypes
if sys.argv[1] == "hip6":
    hip_reference = ctypes.CDLL(sys.argv[2])
for _ in range(2):
    loaded = [ctypes.CDLL(path) for path in sys.argv[2:]]
    for library in reversed(loaded):
        assert not library.run_kernels()
        _ctypes.dlclose(library._handle)
"""


@pytest.mark.parametrize(
    "runtimes",
    [
        "cuda12 cuda12",
        "cuda13-static cuda13-static",
        "cuda11 cuda13 cuda12-static cuda12",
        "hip5 hip5",
        "hip6 hip6",
        "hip7 hip7",
    ],
)
def test_members_launch_the_same_kernels_as_their_originals(tmp_path, runtimes):
    variants = ["library", "managed library"] * 2
    samples = [bed.sample(runtime, variant) for runtime, variant in zip(runtimes.split(), variants, strict=False)]
    files = {f"{index}.so": path.read_bytes() for index, path in enumerate(samples)}
    result, gpu = pack_tree(tmp_path, files), "gfx90a" if "hip" in runtimes else "8.6"
    assert list_members(result) == list(files)

    def run(directory, **variables):
        return bed.run_python(
            LOAD_AND_UNLOAD_SCRIPT, [runtimes.split()[0], *(directory / name for name in files)], gpu, **variables
        )

    expected = run(tmp_path / "original")
    assert expected.launches and not expected.status
    assert run(result.path) == expected
    assert bed.run_kernels(result.path / "0.so", gpu, MULTIDIFF_DEBUG=1).stderr.count("that wait for") == 1
