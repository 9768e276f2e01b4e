"""Generates the golden store: `python -m tests.golden.store`. An existing store is never rewritten."""

import hashlib
import json
import tempfile
from pathlib import Path

import multidiff
from tests.builders import build_compressed_bundle, write_tree
from tests.golden.packed import COMPRESSED, RELEASE, create_linux_hosts
from tests.hosts import BUNDLE, FATBIN

UNITS = {"a.so": [FATBIN, FATBIN, BUNDLE], "b.so": [FATBIN, COMPRESSED, BUNDLE, build_compressed_bundle(BUNDLE)]}

if __name__ == "__main__":
    path = Path(__file__).with_name(f"store-{RELEASE}")
    with tempfile.TemporaryDirectory() as directory:
        hosts = create_linux_hosts(Path(directory))
        files = {name: hosts.build(Path(directory, name), units).read_bytes() for name, units in UNITS.items()}
        assert multidiff.pack(write_tree(Path(directory, "tree"), files), path).added
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    (path / "originals.json").write_text(json.dumps(digests, indent=1) + "\n")
