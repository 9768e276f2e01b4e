"""Inputs and calls that the tests of package formats share."""

import pytest

import multidiff
from multidiff.packing.outcomes import Outcome
from multidiff.packing.settings import Settings
from multidiff.packing.traversal.destinations import OutputOptions
from multidiff.packing.traversal.rewriting import rewrite_inputs
from tests.builders import write_tree
from tests.hosts import BUNDLE, FATBIN

CONTAINERS = [FATBIN] * 12 + [BUNDLE] * 6
LIBRARY_PATH = "demo/lib, \u00e9.so"
STORE_MEMBER_PATHS = ["demo/a/first.so", "demo/a/second.so", "demo/b/third.so"]
TWO_FATBINS = {"demo/a.so": FATBIN, "demo/b.so": FATBIN}
NEW_CONTENTS = FATBIN[:16]
ADDED_PATH = "demo/added/a.so.shared"

for_each_command = pytest.mark.parametrize(
    "command", [["pack", "--fast"], ["thin", "--arch", "8.0"]], ids=lambda command: command[0]
)


def thin_to_sm80(source, output=None, **options):
    return multidiff.thin(source, output, arch="8.0", **options)


def list_targets(path):
    return [usage.target for usage in multidiff.inspect(path).targets]


def run_rewrite(rewrite, sources, approve=lambda: None, **destination):
    return rewrite_inputs(sources, OutputOptions(**destination), rewrite, Settings("fast", 1, None), approve)


def create_replacer(contents):
    """Return a rewrite that gives every library `contents`."""

    def replace_libraries(batch, settings):
        for library in batch.libraries:
            library.output.write_bytes(contents)
        return [Outcome("", library.size, len(contents)) for library in batch.libraries]

    return replace_libraries


def replace_and_add_file(batch, settings):
    """A rewrite that also adds a file in a new directory beside the first library, as packing adds a store."""
    directory, separator, name = batch.libraries[0].relative_path.rpartition("/")
    contents = write_tree(batch.scratch_directory, {"shared": b"%d" % len(batch.libraries)}) / "shared"
    batch.added[f"{directory}{separator}added/{name}.shared"] = contents
    return create_replacer(NEW_CONTENTS)(batch, settings)
