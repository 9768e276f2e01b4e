import sys

from tests import bed
from tests.releasing.recipes import RUNTIME, assert_packed, read_recipes, run_command
from tests.sdist.releases import FUTURE_TAG, NATIVE_TAG, make_release_wheel


def test_the_recipe_gives_an_sdist_that_installs_the_packed_library(tool_environment, tool, tmp_path):
    (recipe,) = read_recipes("One sdist for all wheels")
    make_release_wheel(tmp_path / "wheelhouse", NATIVE_TAG, {"demo/libkernels.so": bed.sample(RUNTIME).read_bytes()})
    make_release_wheel(tmp_path / "wheelhouse", FUTURE_TAG, {})
    tool.find("twine")

    run_command(["sh", "-ec", recipe.replace("python -m", f"'{sys.executable}' -m")], tmp_path, tool_environment)

    assert [path.name for path in (tmp_path / "upload").iterdir()] == ["demo_kernels-1.0.tar.gz"]
    assert_packed(tmp_path / "checked/demo/libkernels.so")
