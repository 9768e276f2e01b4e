"""Runs one workload, and appends a line of JSON for each of its cases: `python worker.py WORKLOADS_FILE NAME OUTPUT`.

A workload is a generator of (case name, function) pairs. Each function returns nested sequences and dictionaries of
tensors, arrays and scalars. The line holds a digest of that value, or the exception that the function raised.
"""

import hashlib
import json
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ERROR_PREFIX = "error: "


def _serialize_value(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for element in value:
            yield from _serialize_value(element)
    elif hasattr(value, "to_dense"):
        import torch

        # NumPy lacks several of PyTorch's types, so the tensor is reinterpreted as bytes.
        tensor = value.detach().cpu().to_dense()
        flat_copy = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
        yield f"{tensor.dtype}{tuple(tensor.shape)}".encode()
        yield flat_copy.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    else:
        yield value.tobytes() if hasattr(value, "tobytes") else repr(value).encode()


def _run_case(function: Callable[[], object]) -> str:
    try:
        return hashlib.sha256(b"".join(_serialize_value(function()))).hexdigest()[:16]
    except Exception as error:
        traceback.print_exc(limit=-1)
        first_line = str(error).partition("\n")[0]
        return f"{ERROR_PREFIX}{type(error).__name__}: {first_line[:200]}"


def main() -> None:
    workloads_file, name, output = sys.argv[1:]
    with open(output, "a", buffering=1) as results:
        for case, function in runpy.run_path(workloads_file)["WORKLOADS"][name]():
            print(json.dumps([case, _run_case(function)]), file=results)
        # No kernel executes on the test bed, so its launch log is the result that depends on the device code.
        if "BED_MACHINE" in os.environ:
            print(json.dumps(["launches", _run_case(Path(os.environ["BED_LOG"]).read_text)]), file=results)


if __name__ == "__main__":
    main()
