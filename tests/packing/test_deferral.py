"""Tests which containers `pack` proves to be read by a runtime only, and what it reports about the others."""

import pytest

import multidiff
from multidiff.core.loader.manifest.layout import IMPORTED_CUDART, STATIC_CUDART
from multidiff.packing.host import analyze_host
from multidiff.packing.registration.proof import NO_DESTRUCTOR, OTHER_USE, UNKNOWN_RUNTIME, WRAPPED_REGISTRATION
from tests import bed
from tests.hosts import BUNDLE, FATBIN, KINDS, START

UNITS = [FATBIN, FATBIN, BUNDLE]
REGISTERED = "FATBIN(unit0) FATBIN(unit1) BUNDLE(unit2)\n"
OTHER_USES = {
    "code": "const void *get_wrapper(void) { return &unit1_wrapper; }",
    "data": "const void *saved_wrapper = &unit1_wrapper;",
    "field": "const char *get_container(void) { return *(const char *const volatile *)&unit1_wrapper.container; }",
    "constructor": START % "print_container((void *)&unit1_wrapper)",
    "store-before-call": "const void *volatile saved;\n" + START % "__cudaRegisterFatBinary(saved = &unit1_wrapper)",
    "call-after-call": START % "__cudaRegisterFatBinary(&unit1_wrapper); print_container((void *)&unit1_wrapper)",
    "local-function": """
        __attribute__((noinline)) static void forward(const struct wrapper *volatile wrapper) {
            print_container(wrapper->container);
            __cudaRegisterFatBinary(wrapper);
        }\n"""
    + START % "forward(&unit1_wrapper)",
}


def prove(path):
    return analyze_host(memoryview(path.read_bytes())).registration


@pytest.mark.parametrize("kind", KINDS)
def test_containers_that_are_only_registered_are_deferred(hosts, tmp_path, kind):
    assert prove(hosts.build(tmp_path / "host", UNITS, kind)).load_time_reasons == [None] * 3


@pytest.mark.parametrize("options", ["-O0", "-O3", "-fno-plt", "-fcf-protection=full", "-Wl,-z,ibtplt"])
def test_compiler_options_do_not_prevent_the_proof(hosts, tmp_path, options):
    assert prove(hosts.build(tmp_path / "host", UNITS, "ld", options)).load_time_reasons == [None] * 3


@pytest.mark.parametrize("use", OTHER_USES.values(), ids=OTHER_USES)
@pytest.mark.parametrize("kind", ["ld", "lld-relr-no-init", "ld-program", "arm-ld"])
def test_any_other_use_of_a_wrapper_prevents_its_deferral(hosts, tmp_path, kind, use):
    library = hosts.build(tmp_path / "host", UNITS, kind, source=REGISTERED + use)
    assert prove(library).load_time_reasons == [None, OTHER_USE, None]


@pytest.mark.parametrize("kind", ["ld", "arm-ld"])
def test_a_wrapper_may_be_registered_after_other_code_in_a_function(hosts, tmp_path, kind):
    registration = START % "print_container(zeros); if (zeros[1]) __cudaRegisterFatBinary(&unit1_wrapper)"
    library = hosts.build(tmp_path / "host", UNITS, kind, source=REGISTERED + registration)
    assert prove(library).load_time_reasons == [None] * 3


# Each follows an `adrp` of the wrapper's page into x1.
AARCH64_SEQUENCES = {
    "mov x2, x1; add x0, x2, {offset}": OTHER_USE,
    "str x1, [sp]; ret; ldp x3, x2, [sp]; ldr x0, [x2, {offset}]": OTHER_USE,
    "b 1f; adrp x1, .; ret; 1: add x0, x1, {offset}": OTHER_USE,
    "ret; add x0, x2, {offset}": None,
    "ret; adrp x1, .; add x0, x1, {offset}": None,
}


@pytest.mark.parametrize("code", AARCH64_SEQUENCES)
def test_an_aarch64_page_offset_is_a_use_only_if_its_register_may_hold_the_page(hosts, tmp_path, code):
    """A static cudart has such offsets of its own, and its data shares the wrappers' page."""
    use = f'void use(void) {{ __asm__("adrp x1, unit1_wrapper; {code.format(offset=":lo12:unit1_wrapper")}"); }}'
    library = hosts.build(tmp_path / "host", UNITS, "arm-ld", source=REGISTERED + use)
    assert prove(library).load_time_reasons == [None, AARCH64_SEQUENCES[code], None]


@pytest.mark.parametrize("strip_option", [[], ["-s", "-fvisibility=hidden"]], ids=["symbols", "stripped"])
def test_a_wrapped_registration_is_not_deferred(hosts, tmp_path, strip_option):
    wrapping = """
        void **__real___cudaRegisterFatBinary(const struct wrapper *);
        const char *volatile saved;
        __attribute__((noinline)) void **__wrap___cudaRegisterFatBinary(const struct wrapper *wrapper) {
            saved = wrapper->container;
            return __real___cudaRegisterFatBinary(wrapper);
        }"""
    options = ["-Wl,--wrap=__cudaRegisterFatBinary", *strip_option]
    library = hosts.build(tmp_path / "host", UNITS, "ld", *options, source=REGISTERED + wrapping)
    assert prove(library).load_time_reasons[:2] == [OTHER_USE if strip_option else WRAPPED_REGISTRATION] * 2


def test_a_library_without_a_destructor_is_not_deferred(hosts, tmp_path):
    library = hosts.build(tmp_path / "host", UNITS, "ld-no-init", "-Ddestructor=used")
    assert prove(library).load_time_reasons == [NO_DESTRUCTOR] * 3


@pytest.mark.parametrize(
    ("runtime", "expected"),
    [("cuda13", (IMPORTED_CUDART, 0)), ("cuda12-static", (STATIC_CUDART, 12)), ("cuda135-static", (STATIC_CUDART, 13))],
)
def test_the_runtime_is_identified_from_the_registration_call(runtime, expected):
    proof = prove(bed.sample(runtime))
    assert proof.cuda_route[:2] == expected and not any(proof.load_time_reasons)


def test_a_static_cudart_from_a_newer_toolkit_is_not_trusted(tmp_path):
    library = tmp_path / "newer.so"
    library.write_bytes(bed.sample("cuda13-static").read_bytes().replace(b"release 13.", b"release 14."))
    assert set(prove(library).load_time_reasons) == {UNKNOWN_RUNTIME}


def test_pack_and_inspect_report_the_code_that_is_rebuilt_at_load(hosts, cli, tmp_path):
    source = " ".join(f"FATBIN(unit{index})" for index in range(6)) + OTHER_USES["data"]
    library = hosts.build(tmp_path / "original.so", [FATBIN] * 6, source=source)
    (outcome,) = multidiff.pack(library, tmp_path / "packed.so", effort="fast").libraries
    assert [(code.size, code.reason) for code in outcome.load_time_code] == [(len(FATBIN), OTHER_USE)]
    assert OTHER_USE in cli("inspect", library).stdout.decode()
