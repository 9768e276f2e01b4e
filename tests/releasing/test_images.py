import shutil
import zipfile

import pytest

import multidiff
from scripts.image_sizes import measure_layer_size
from tests import bed
from tests.builders import read_cubin
from tests.container_images import convert_and_unpack, copy_image, unpack_image, write_image
from tests.releasing import images
from tests.releasing.recipes import RUNTIME, assert_packed, assert_same_launches, read_recipes, run_command, run_kernels
from tests.wheels import WHEEL_NAME, make_wheel


@pytest.fixture
def build_image(build_tool_wheel, packed_sample, offline_environment, tmp_path):
    context, sample = tmp_path / "context", bed.sample(RUNTIME)
    for name, library in (("lib", sample), ("packed", packed_sample)):
        (context / name).mkdir(parents=True)
        shutil.copy(library, context / name)
    wheel = make_wheel(tmp_path / WHEEL_NAME, {"demo/libkernels.so": sample.read_bytes()})
    (context / "requirements.txt").write_text(f"{wheel}\n")
    _write_runtime_wheel(build_tool_wheel(context / "tools"))
    return lambda dockerfile: images.build_stages(dockerfile, context, tmp_path / "stages", offline_environment)


def _write_runtime_wheel(full_wheel):
    """Repackage multidiff/runtime as multidiff_runtime, as scripts/wheels does."""
    with zipfile.ZipFile(full_wheel) as source:
        names = [name for name in source.namelist() if name.startswith("multidiff/runtime/")]
        files = {name.replace("/", "_", 1): source.read(name) for name in names}
    files |= {
        "multidiff_runtime-1.dist-info/METADATA": b"Metadata-Version: 2.1\nName: multidiff-runtime\nVersion: 1\n",
        "multidiff_runtime-1.dist-info/WHEEL": b"Wheel-Version: 1.0\n",
        "multidiff_runtime-1.dist-info/RECORD": b"",
    }
    with zipfile.ZipFile(full_wheel.with_name("multidiff_runtime-1-py3-none-manylinux_2_17_x86_64.whl"), "w") as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)


def assert_thin(library):
    assert_same_launches(library, "9.0")
    assert not run_kernels(library, "8.6").launches


@pytest.mark.parametrize("command", ["thin /opt/venv --arch 9.0", "pack /opt/venv"])
def test_an_image_of_python_packages(build_image, command):
    dockerfile = read_recipes("An image for one GPU")[0]
    assert "thin /opt/venv --arch 9.0" in dockerfile
    build_stage, image = build_image(dockerfile.replace("thin /opt/venv --arch 9.0", command))
    (library,) = image.root.glob("opt/venv/lib/*/site-packages/demo/libkernels.so")
    (assert_thin if "thin" in command else assert_packed)(library)
    installed_size = build_stage.layer_sizes[-2]
    assert sum(image.layer_sizes) < installed_size - measure_layer_size([bed.sample(RUNTIME)]) / 4
    assert not list(image.root.rglob("*multidiff*"))


def test_an_image_for_one_gpu_from_a_packed_library(build_image):
    _, image = build_image(read_recipes("An image for one GPU")[1])
    assert_thin(image.root / "usr/local/lib/libkernels.so")
    assert sum(image.layer_sizes) < measure_layer_size([bed.sample(RUNTIME)]) / 2


def test_an_image_that_someone_else_built(tool, tool_environment, tmp_path):
    layers = [{"etc/text": b"base"}, {"lib/libkernels.so": bed.sample(RUNTIME).read_bytes(), "k.cubin": read_cubin(80)}]
    source, destination = (f"docker-archive:{tmp_path}/{name}.tar" for name in ("source", "destination"))
    copy_image(tool, f"oci:{write_image(tmp_path / 'built', layers)}:latest", source)
    (script,) = read_recipes("An image that someone else built")
    run_command(f"set -e\n{script}", tmp_path, tool_environment | {"SOURCE": source, "DESTINATION": destination})
    root = convert_and_unpack(tool, destination, tmp_path)
    assert_thin(root / "lib/libkernels.so")
    assert sorted(path.name for path in root.iterdir()) == ["etc", "lib"]


def test_a_packed_image(tool, tmp_path):
    image = write_image(tmp_path / "image", [{"lib/libkernels.so": bed.sample(RUNTIME).read_bytes()}])
    multidiff.pack(image, in_place=True, effort="fast")
    assert_packed(unpack_image(tool, image) / "lib/libkernels.so")


def test_an_image_with_every_gpu(build_image):
    (dockerfile,) = read_recipes("An image with every GPU")
    _, image = build_image(dockerfile)
    library = image.root / "usr/local/lib/libkernels.so"
    assert_packed(library)
    assert sum(image.layer_sizes) < measure_layer_size([bed.sample(RUNTIME)]) * 2 / 3
