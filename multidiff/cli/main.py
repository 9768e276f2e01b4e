"""The table of commands, and the program's entry point."""

from multidiff.cli.feedback import show_progress
from multidiff.runtime import cli as reading
from multidiff.runtime.cli.program import Program, run_program

_PURPOSE = "Make libraries, wheels and code that are built for many GPUs and CPUs small."
_EXAMPLES = """
  multidiff inspect dist/*.whl                       where the bytes go, and what you could gain
  multidiff pack libfoo.so -o small/libfoo.so        a drop-in that rebuilds its own GPU code
  multidiff sdist dist/*.whl -C upload               one small sdist for all wheels of a release
  multidiff verify dist/*.whl --against wheelhouse   check that packing lost nothing
  multidiff thin /opt/venv --arch 9.0 --in-place     only the code for that GPU
  multidiff encode a.o b.o c.o                       writes a.mdiff
  multidiff extract a.mdiff --arch gfx90a            that variant, byte for byte"""
_COMMANDS = {
    "inspect": "multidiff.cli.inspect",
    "pack": "multidiff.cli.pack",
    "sdist": "multidiff.cli.sdist",
    "unpack": "multidiff.cli.unpack",
    "thin": "multidiff.cli.thin",
    "encode": "multidiff.cli.encode",
    "merge": "multidiff.cli.merge",
    **reading.COMMANDS,
    "verify": "multidiff.cli.verify",
}


def main(arguments: list[str] | None = None) -> int:
    return run_program(Program("multidiff", _PURPOSE, _EXAMPLES, _COMMANDS, show_progress), arguments)
