"""`thin` and `pack --arch`: which code they keep, and what they report."""

import random
import re
import shutil

import pytest

import multidiff
from multidiff.packing import thin_file
from tests import builders
from tests.builders import (
    FIXTURES,
    ZSTD,
    build_fatbin,
    build_fatbin_entry,
    read_cubin,
    read_hsaco,
    read_tree,
    write_tree,
)
from tests.hosts import BUNDLE, FATBIN, START, parse_printed_containers, select_code

UNITS = [FATBIN] * 8 + [BUNDLE] * 4


@pytest.fixture(scope="module")
def original(hosts, tmp_path_factory):
    return hosts.build(tmp_path_factory.mktemp("original") / "libhost.so", UNITS)


@pytest.mark.parametrize("kind", ["ld", "lld-pie", "arm-ld"])
def test_a_thin_file_is_shorter_and_has_the_code_for_its_gpus(hosts, tmp_path, kind):
    original = hosts.build(tmp_path / "host", UNITS, kind)
    result = multidiff.thin(original, tmp_path / "thin", arch="8.6;gfx90a")
    (outcome,) = result.libraries
    assert result.size == outcome.size == result.path.stat().st_size < 0.45 * result.original_size
    assert outcome.dropped_size > 0.55 * result.original_size and not outcome.reason and not outcome.is_emptied
    assert hosts.read_interface(result.path) == hosts.read_interface(original)
    assert hosts.get_registered_code(result.path) == select_code("sm_80 gfx90a", UNITS)


def test_every_kind_of_file_keeps_what_extract_would(encoded, tmp_path):
    files = {path.name: path.read_bytes() for path in [*FIXTURES.glob("containers/*"), *FIXTURES.glob("windows/*")]}
    files["k.kpack"] = builders.build_kpack({("lib#0", gpu): read_hsaco(gpu) for gpu in ("gfx906", "gfx90a")})
    files["ccob"] = builders.build_compressed_bundle(BUNDLE, level=19)
    arch = "9.0,gfx90a"
    encoded(files, effort="fast").extract(tmp_path / "extracted", arch)
    result = multidiff.thin(write_tree(tmp_path / "in", files), tmp_path / "thin", arch=arch)
    assert {outcome.name: outcome.reason for outcome in result.libraries} == dict.fromkeys(files)
    archives = [encoded(read_tree(tmp_path / name), effort="fast") for name in ("extracted", "thin")]
    code = [
        {member.name: archive.read(member.name) for member in archive.members if member.container}
        for archive in archives
    ]
    assert code[0] == code[1] and len(code[0]) >= len(files)


def test_kept_entries_are_copied_unchanged(tmp_path):
    entries = [build_fatbin_entry(sm, read_cubin(sm), flags=ZSTD, level=11) for sm in (80, 90)]
    multidiff.thin(write_tree(tmp_path, {"k": build_fatbin(*entries)}) / "k", arch="9.0", in_place=True)
    assert read_tree(tmp_path) == {"k": build_fatbin(entries[1])}


def test_code_that_the_host_points_into_stays_and_is_reported(cli, hosts, tmp_path):
    source = 'FATBIN(unit0) CONTAINER(unit1, ".rodata", 8) CONTAINER(unit2, ".rodata", 8) const char *in = unit2 + 80;'
    source += START % "print_container(unit1); print_container(unit2)"
    messages = cli(
        "thin", hosts.build(tmp_path / "host", [FATBIN] * 3, source=source), "-o", "thin", "--arch", "90"
    ).stderr
    assert "of device code stays: the host points into" in messages
    received = list(parse_printed_containers(hosts.run(tmp_path / "thin").stdout))
    assert received == [build_fatbin(build_fatbin_entry(90, read_cubin(90)))] * 2 + [FATBIN]


@pytest.mark.parametrize("command", ["thin", "pack"])
def test_a_device_that_no_input_serves_changes_nothing(cli, tmp_path, command):
    files = {"cuda": FATBIN, "hip": BUNDLE, "text": b"text"}
    write_tree(tmp_path, files)
    for arch, cause in [("9.0,7.0", "no code for 7.0; the targets are gfx906"), ("h100", "h100 is not the name")]:
        assert cause in cli(command, *files, "--in-place", "--arch", arch, status=1).stderr
        assert read_tree(tmp_path) == files
    messages = cli(command, *files, "--in-place", "--arch", "9.0,7.0", "--allow-missing", "-q").stderr
    assert messages == "left with no device code: hip\n"


def test_each_input_need_not_serve_every_device(cli, tmp_path):
    write_tree(tmp_path, {"cuda": FATBIN, "hip": BUNDLE, "text": b"text"})
    cli("thin", "cuda", "hip", "text", "-C", "out", "--arch", "9.0", "--arch", "gfx942")
    assert list(builders.parse_bundle((tmp_path / "out/hip").read_bytes()))[1:] == [builders.format_hip_id("gfx942")]
    assert "has no CUDA or HIP code" in cli("thin", "text", "--in-place", "--arch", "9.0").stderr


def test_a_truncated_library_is_not_reported_as_having_no_code(original, tmp_path):
    directory = write_tree(tmp_path, {"k.so": original.read_bytes()[:-100]})
    (outcome,) = multidiff.thin(directory, arch="9.0", in_place=True).libraries
    assert "or damaged" in outcome.reason


def test_files_for_other_gpus_are_kept_without_a_warning(cli, tmp_path):
    files = {f"{gpu}.hsaco": read_hsaco(gpu) for gpu in ("gfx906", "gfx90a")}
    files |= {f"{gpu}.co": builders.build_hip_bundle({gpu: read_hsaco(gpu)}) for gpu in ("gfx906", "gfx90a")}
    messages = cli("thin", write_tree(tmp_path / "in", files), "--arch", "gfx90a", "--in-place").stderr
    assert "gfx906.hsaco: left as it is: it is all code for another GPU" in messages and "left with no" not in messages
    after = read_tree(tmp_path / "in")
    assert len(after.pop("gfx906.co")) < 100 and len(after) == 3 and after.items() <= files.items()


def test_damaged_headers_give_a_reason_or_a_checked_result(hosts, tmp_path):
    rng, reasons = random.Random(0), set()
    paths = [hosts.build(tmp_path / "host", [FATBIN, BUNDLE]), FIXTURES / "other/concatenated.fatbin"]
    for data in (path.read_bytes() for path in [*paths, *sorted(FIXTURES.glob("containers/*"))]):
        starts = [0, *(match.start() for match in re.finditer(rb"\x50\xed\x55\xba|__CLANG|CCOB|FPIH", data))]
        for _ in range(20):
            damaged = bytearray(data)
            for _ in range(rng.randint(1, 6)):
                position = rng.choice([rng.choice(starts) + rng.randrange(400), -rng.randrange(1, 2000)])
                damaged[position % len(data)] = rng.choice([0, 1, 0x80, 0xFF, rng.randrange(256)])
            path = write_tree(tmp_path, {"input": bytes(damaged)}) / "input"
            result = multidiff.thin(path, arch="9.0,gfx90a", in_place=True, allow_missing=True)
            reasons.add(result.libraries[0].reason)
            assert (path.read_bytes() == damaged) == bool(result.libraries[0].reason)
    assert None in reasons and len(reasons) > 2


def test_a_result_with_wrong_code_never_replaces_the_original(original, tmp_path, monkeypatch):
    def write_corrupt_file(file, output, *other_arguments):
        write(file, output, *other_arguments)
        output.write_bytes(output.read_bytes().replace(b".nv.info", b".nv.inf0"))

    write = thin_file._write_thin_file
    monkeypatch.setattr(thin_file, "_write_thin_file", write_corrupt_file)
    result = multidiff.thin(write_tree(tmp_path, {"k": original.read_bytes()}) / "k", arch="9.0", in_place=True)
    assert "failed its check" in result.libraries[0].reason
    assert read_tree(tmp_path) == {"k": original.read_bytes()}


def test_pack_with_arch_packs_the_thin_library(hosts, original, tmp_path):
    thin = multidiff.thin(original, directory=tmp_path / "thin", arch="8.0,9.0")
    result = multidiff.pack(original, directory=tmp_path / "packed", arch="8.0,9.0", effort="fast")
    assert result.libraries[0].reason is None and result.size < thin.size
    assert result.libraries[0].original_size == original.stat().st_size
    assert hosts.get_registered_code(result.path, MULTIDIFF_ARCH="all") == select_code("sm_80 sm_90", UNITS)
    assert hosts.get_registered_code(result.path, MULTIDIFF_ARCH="9.0") == select_code("sm_90", UNITS)
    with multidiff.open(result.path) as archive:
        assert archive.read(original.name) == thin.path.read_bytes()


def test_a_library_too_small_to_pack_is_still_thinned(cli, hosts, tmp_path):
    messages = cli("pack", hosts.build(tmp_path / "host", [BUNDLE]), "--arch", "gfx90a", "-o", "out").stderr
    assert "thinned" in messages and "not packed: it would not shrink" in messages
    assert hosts.get_registered_code(tmp_path / "out") == select_code("gfx90a", [BUNDLE])


def test_nvlink_links_the_same_code_from_a_thin_object(tool, tmp_path):
    """nvlink prefers PTX for a closer architecture to an older cubin."""
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    write_tree(tmp_path, {"k.cu": b"__global__ void k(int *p) {\n#ifdef __CUDA_ARCH__\n*p = __CUDA_ARCH__;\n#endif\n}"})
    codes = ["compute_80,code=sm_80", "compute_86,code=compute_86", "compute_90,code=sm_90"]
    tool("nvcc", "-dc", "k.cu", *(f"-gencode=arch={code_option}" for code_option in codes), cwd=tmp_path)
    assert multidiff.thin(tmp_path / "k.o", tmp_path / "thin.o", arch="8.6").libraries[0].dropped_size
    for name in ("k", "thin"):
        tool("nvcc", "-dlink", "-cubin", "-arch=sm_86", f"{name}.o", "-o", f"{name}.cubin", cwd=tmp_path)
    code = [tool("readelf", "-x", ".text._Z1kPi", tmp_path / f"{name}.cubin") for name in ("k", "thin")]
    assert code[0] == code[1] and "0x00000000" in code[0]
