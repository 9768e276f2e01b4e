"""Compiled code in other programs' call stacks: tail calls, stack switching, unwinding and line information."""

import pytest

from tests.builders import ROOT
from tests.core.compiler.programs import Program

SOURCE = """
    @external("visitor")
    def visitor() -> int: ...

    @exported("forward")
    def forward(successor: int, narrow: I32, wide: int) -> int:
        scratch = local_span(I64, 64)
        scratch[wide] = narrow
        if successor:
            jump_to(successor)
        return scratch[5] + wide

    @callback
    def visit(address: int) -> int:
        return call_at(address, visitor) + 10

    @exported("visit_on")
    def visit_on(top: int, address: int) -> int:
        return call_on_stack(top, visit, address) + 1
"""
EXPECTED = """returned 2
arguments 1 -3 5
called by main 1
returned 42
on the other stack 1
unwinds to main 1
returned 111
"""


def build_program(tool, directory, machine, compiler):
    program = Program(directory, SOURCE).link(machine)
    tool(compiler, ROOT / "tests/c/call_stacks.c", program.library, f"-Wl,-rpath,{directory}", "-o", directory / "main")
    return program


@pytest.mark.parametrize(
    ("machine", "compiler", "emulator"),
    [(None, "cc", []), ("aarch64", "aarch64-linux-gnu-gcc", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"])],
)
def test_tail_call_leaves_no_frame_and_switched_stack_unwinds(tool, tmp_path, machine, compiler, emulator):
    build_program(tool, tmp_path, machine, compiler)
    assert tool(*emulator, tmp_path / "main") == EXPECTED


def test_debugger_shows_python_source_lines(tool, tmp_path):
    program = build_program(tool, tmp_path, None, "cc")
    script = ["-ex", "break visitor", "-ex", "run", "-ex", "backtrace"]
    report = tool("gdb", "-nx", "-batch", *script, tmp_path / "main")
    assert f"visit () at {program.path}:15" in report
    assert f"visit_on () at {program.path}:19" in report
    assert " main ()" in report
