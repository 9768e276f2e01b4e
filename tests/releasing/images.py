"""Runs a Dockerfile without a container engine. A directory simulates the file system of each stage."""

import re
import shutil
import venv
from pathlib import Path
from typing import NamedTuple

from scripts.image_sizes import measure_layer_size
from tests.releasing.recipes import run_command

_ABSOLUTE_PATH = re.compile(r"(?<=[\s=])/")


class Stage(NamedTuple):
    root: Path
    layer_sizes: list[int]
    """The size of each layer, excluding the base image."""


def build_stages(dockerfile, context, directory, environment):
    """Return the stages, in order."""
    stages, root = {}, directory / "root"
    for index, text in enumerate(dockerfile.split("FROM ")[1:]):
        heading, *lines = filter(None, text.splitlines())
        image, _, name = heading.partition(" AS ")
        stage = Stage(directory / str(index), [])
        _create_base_image(image, root)
        for line in lines:
            previous_files = _list_file_versions(root)
            instruction, _, arguments = _ABSOLUTE_PATH.sub(f"{root}/", line).partition(" ")
            if instruction == "COPY":
                _run_copy_instruction(arguments.split(), context, stages, root)
            elif instruction == "RUN":
                run_command(arguments, root, environment | {"PATH": f"{root}/usr/local/bin"})
            else:
                assert instruction == "ENV" and line == lines[-1], "ENV is supported only as the last instruction"
            stage.layer_sizes.append(measure_layer_size(path for path, _ in _list_file_versions(root) - previous_files))
        # Every stage is built at one path, because a virtual environment records its own path.
        stages[name] = stage
        root.rename(stage.root)
    return list(stages.values())


def _create_base_image(image, root):
    scripts = {"ldconfig": f"/sbin/ldconfig -n {root}/usr/local/lib"}
    if image.startswith("python:"):
        venv.create(root / "usr/local", symlinks=True)
        scripts["pip"] = 'python -m pip "$@"'
    (root / "usr/local/bin").mkdir(parents=True, exist_ok=True)
    for name, command in scripts.items():
        (root / "usr/local/bin" / name).write_text(f"#!/bin/sh\nexec {command}\n")
        (root / "usr/local/bin" / name).chmod(0o755)


def _list_file_versions(root):
    return {(path, path.lstat().st_ctime_ns) for path in root.rglob("*")}


def _run_copy_instruction(arguments, context, stages, root):
    *patterns, destination = arguments
    if patterns[0].startswith("--from="):
        context = stages[patterns.pop(0).removeprefix("--from=")].root
    Path(destination).mkdir(parents=True, exist_ok=True)
    for pattern in patterns:
        (source,) = context.glob(pattern.removeprefix(f"{root}/"))
        if source.is_dir():
            shutil.copytree(source, destination, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy(source, destination)
