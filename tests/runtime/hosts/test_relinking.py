"""Thin libraries and programs lose the pages of the dropped code, and nothing else."""

import re

import pytest

from tests.hosts import BUNDLE, FATBIN, START, select_code

TARGETS = "sm_80 gfx906"


@pytest.fixture
def thin(encoded, tmp_path):
    def extract_thin(path, targets="sm_80"):
        (extracted,) = encoded({"host": path.read_bytes()}, effort="fast").extract(tmp_path / "thin", targets.split())
        extracted.path.chmod(0o755)
        return extracted.path

    return extract_thin


# Packing uses the same layout code, and its tests cover every kind.
@pytest.mark.parametrize("kind", ["ld", "ld-relr-now", "gold", "lld", "ld-pie", "ld-program", "arm-ld"])
def test_a_thin_file_shrinks_and_survives_tools(hosts, thin, tmp_path, kind):
    containers = [FATBIN, FATBIN, BUNDLE, BUNDLE]
    original = hosts.build(tmp_path / "host", containers, kind)
    path = thin(original, TARGETS)
    assert path.stat().st_size < original.stat().st_size - len(FATBIN) - len(BUNDLE) // 2
    assert hosts.read_interface(path) == hosts.read_interface(original)
    for variant in [path, *hosts.iter_edited_copies(path)]:
        assert hosts.get_registered_code(variant) == select_code(TARGETS, containers), variant.name


OTHER_REFERENCES = {
    "code": START % "print_container(unit1)",
    "data": "static const char *volatile pointer = unit1;\n" + START % "print_container(pointer)",
    "symbol": '__asm__(".globl shared; .set shared, unit1"); extern const char shared[];\n'
    + START % "print_container(shared)",
}


@pytest.mark.parametrize("kind", ["ld", "ld-relr-now", "ld-program", "arm-ld", "arm-lld", "arm-program"])
@pytest.mark.parametrize("reference", OTHER_REFERENCES)
def test_a_container_with_other_references_keeps_its_address(hosts, thin, tmp_path, kind, reference):
    source = "FATBIN(unit0) FATBIN(unit1) FATBIN(unit2) FATBIN(unit3)\n" + OTHER_REFERENCES[reference]
    original = hosts.build(tmp_path / "host", [FATBIN] * 4, kind, source=source)
    path = thin(original)
    assert path.stat().st_size < original.stat().st_size - len(FATBIN)
    for variant in [path, next(hosts.iter_edited_copies(path))]:
        assert hosts.get_registered_code(variant) == select_code(TARGETS, [FATBIN] * 5)


def test_a_hole_between_unmovable_containers_is_removed(hosts, thin, tmp_path):
    source = 'FATBIN(unit0) FATBIN(unit1) CONTAINER(unit2, ".nv_fatbin", 8)\n' + START % "print_container(unit2)"
    path = thin(hosts.build(tmp_path / "host", [FATBIN] * 3, source=source))
    assert path.stat().st_size < 2.2 * len(FATBIN)
    for variant in [path, *hosts.iter_edited_copies(path)]:
        assert hosts.get_registered_code(variant) == select_code(TARGETS, [FATBIN] * 3)


def test_a_library_that_patchelf_has_edited_shrinks(hosts, thin, tool, tmp_path):
    *_, original = hosts.iter_edited_copies(hosts.build(tmp_path / "host", [FATBIN] * 2))
    path = thin(original)
    assert path.stat().st_size < original.stat().st_size - len(FATBIN)
    assert hosts.get_registered_code(path) == select_code(TARGETS, [FATBIN] * 2)
    assert re.findall(r"\.(sm_\w+)\.cubin", tool("cuobjdump", "--list-elf", path)) == ["sm_80"] * 2


def test_patchelf_can_add_an_entry_to_a_program_whose_large_tables_moved(hosts, thin, tool, tmp_path):
    functions = "".join(f"void function{index}(void) {{}}\n" for index in range(300))
    path = thin(
        hosts.build(tmp_path / "host", [FATBIN], "ld-program", "-rdynamic", source=f"FATBIN(unit0) {functions}")
    )
    tool("patchelf", "--add-needed", "libm.so.6", path)
    assert hosts.get_registered_code(path) == select_code(TARGETS, [FATBIN])


def test_appended_data_remains_at_the_end_of_the_file(hosts, thin, tmp_path):
    original = hosts.build(tmp_path / "host", [FATBIN] * 2)
    original.write_bytes(original.read_bytes() + b"a signature")
    path = thin(original)
    assert path.read_bytes().endswith(b"a signature") and path.stat().st_size == original.stat().st_size
    assert hosts.get_registered_code(path) == select_code(TARGETS, [FATBIN] * 2)
