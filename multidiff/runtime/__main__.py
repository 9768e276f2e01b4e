from .cli import COMMANDS
from .cli.program import Program, run_program

_EXAMPLES = """
  %(prog)s extract a.mdiff --arch gfx90a
  %(prog)s list a.mdiff"""

raise SystemExit(run_program(Program(f"python -m {__package__}", "Read multidiff archives.", _EXAMPLES, COMMANDS)))
