import json

import pytest

from tests import bed
from tests.builders import write_tree
from tests.releasing.recipes import RUNTIME, assert_packed, read_recipes, run_command

BUILDERS = {
    "conda-build": ("meta.yaml", "recipe --croot out --override-channels -c conda-forge --no-anaconda-upload"),
    "rattler-build": ("recipe.yaml", "build --recipe recipe --output-dir out --test skip"),
}
# conda's compilers link with these options, so each library contains the prefix.
LINKER_OPTIONS = "-Wl,-rpath,$ENV{PREFIX}/lib,--disable-new-dtags"


@pytest.mark.parametrize("builder", BUILDERS)
def test_libraries_work_in_another_prefix_alone_and_with_a_store(
    builder, cmake_project, tool_environment, tool, tmp_path
):
    # A library with a link from another directory joins no store.
    install_commands = f"""
        set(CMAKE_SHARED_LINKER_FLAGS {LINKER_OPTIONS})
        install(TARGETS kernels more LIBRARY DESTINATION lib)
        install(TARGETS alone LIBRARY DESTINATION lib/plugins)
        install(CODE [[file(CREATE_LINK plugins/libalone.so.1.2.3
          "$ENV{{DESTDIR}}${{CMAKE_INSTALL_PREFIX}}/lib/libalone.so" SYMBOLIC)]])"""
    source, (name, arguments) = cmake_project("kernels more alone", install_commands), BUILDERS[builder]
    script, check = read_recipes("A conda package")
    script = script.replace("multidiff pack", "multidiff pack --shared-store")
    description = {"package": {"name": "sample", "version": "1.0"}, "source": {"path": str(source)}}
    write_tree(tmp_path / "recipe", {name: json.dumps(description).encode(), "build.sh": script.encode()})
    run_command([tool.find(builder), *arguments.split()], tmp_path, tool_environment)
    (package,) = (tmp_path / "out/linux-64").glob("sample-*.conda")
    create_arguments = [
        "create",
        "--yes",
        "--offline",
        "--root-prefix",
        tmp_path / "root",
        "--prefix",
        tmp_path / "other",
    ]
    run_command([tool.find("micromamba"), *create_arguments, package], tmp_path, tool_environment)

    directory = tmp_path / "other/lib"
    (store,) = directory.glob("multidiff.libs/*")
    assert store.stat().st_size < bed.sample(RUNTIME).stat().st_size / 2
    for name, has_store in (("libkernels.so", True), ("libmore.so", True), ("libalone.so", False)):
        linkage = tool("readelf", "--dynamic", directory / name)
        assert "[$ORIGIN" in linkage and "placehold" not in linkage and (store.name in linkage) == has_store
        assert_packed(directory / name)
    run_command(check, tmp_path, tool_environment | {"PREFIX": str(directory.parent)})
    assert list((tmp_path / "checked").glob("*sm_90.cubin"))
