"""Tests the commands' output, messages and exit statuses."""

import ast
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import zipfile

import pytest

import multidiff
from tests import builders
from tests.builders import FIXTURES, ROOT, SAMPLE, read_hsaco, read_tree, write_tree

VARIANTS = {"a.o": read_hsaco("gfx906"), "b.o": read_hsaco("gfx90a"), "c.o": read_hsaco("gfx942")}


@pytest.fixture
def archive(tmp_path):
    write_tree(tmp_path / "in", VARIANTS)
    return multidiff.encode([tmp_path / "in" / name for name in VARIANTS], tmp_path / "k.mdiff").path.name


def test_encode_extract_and_verify_round_trip(cli, tmp_path):
    write_tree(tmp_path, VARIANTS)
    process = cli("encode", "a.o", "b.o", "c.o")
    assert not process.stdout
    assert process.stderr.startswith("a.mdiff: 3 files, 3 targets, ") and process.stderr.count("\n") == 1
    (tmp_path / "b.o").unlink()
    cli("extract", "a.mdiff", "--arch", "gfx90a")
    assert {name: data for name, data in read_tree(tmp_path).items() if name != "a.mdiff"} == VARIANTS
    assert cli("verify", "a.mdiff").stderr == "a.mdiff: OK\n"


def test_extract_writes_to_each_destination_kind(cli, archive, tmp_path):
    assert cli("extract", archive, "--arch", "gfx942", "-c").stdout == VARIANTS["c.o"]
    assert not cli("-q", "extract", archive, "-o", "one", "a.o").stderr
    assert (tmp_path / "one").read_bytes() == VARIANTS["a.o"]
    cli("extract", archive, "a.o", "-C", "new/directory", "-T1", "b.o", "-v")
    assert sorted(os.listdir(tmp_path / "new/directory")) == ["a.o", "b.o"]
    assert "name one of: a.o, b.o, c.o" in cli("extract", archive, "-c", status=1).stderr


def test_nothing_is_overwritten_without_force(cli, archive, tmp_path):
    write_tree(tmp_path, {"c.o": b"precious"})
    assert "c.o: exists already; use --force" in cli("extract", archive, status=1).stderr
    assert "k.mdiff: exists already" in cli("encode", "c.o", "-o", archive, status=1).stderr
    assert sorted(os.listdir(tmp_path)) == ["c.o", "in", "k.mdiff"]
    cli("extract", archive, "-f")
    assert (tmp_path / "c.o").read_bytes() == VARIANTS["c.o"]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("encode absent.o", "absent.o: No such file or directory"),
        ("encode /dev/null", "/dev/null: is not a regular file, a directory or a symbolic link"),
        ("encode in -o no/such/directory.mdiff", "no/such/directory.mdiff: No such file"),
        ("encode in/a.o -f -o in/a.o", "in/a.o: is one of the inputs"),
        ("encode in -f -o in/a.o", "in/a.o: is one of the inputs"),
        ("encode in/a.o -f -o in", "in: is a directory"),
        ("encode in/a.o -o new/", "new/: is a directory"),
        ("encode in -o -", "cannot go to stdout"),
        ("encode x=in/a.o y=in/a.o", "is given twice"),
        ("extract absent.mdiff", "absent.mdiff: No such file or directory"),
        ("extract in", "in: is not a regular file"),
        ("list in/a.o", "in/a.o: not a multidiff archive"),
        ("extract k.mdiff --arch gfx1100", "the archive's targets are gfx906, gfx90a, gfx942"),
        ("extract k.mdiff a.o -f -o k.mdiff", "k.mdiff: is the archive itself"),
        ("extract k.mdiff -C in/a.o", "in/a.o: File exists"),
        ("inspect absent", "absent: No such file or directory"),
    ],
)
def test_errors_name_the_file_and_the_cause(cli, archive, tmp_path, command_line, message):
    original_tree = read_tree(tmp_path)
    assert message in cli(*command_line.split(), status=1).stderr
    assert read_tree(tmp_path) == original_tree


@pytest.mark.parametrize(
    "command_line", ["", "encode", "encode a --fast --best", "extract a -c -C b", "verify a -T -1"]
)
def test_usage_errors_exit_with_status_2(cli, command_line):
    assert "usage:" in cli(*command_line.split(), status=2).stderr


def test_help_and_version_are_printed(cli):
    assert cli("--version").stdout == f"multidiff {multidiff.__version__}\n".encode()
    for command in ("", "encode", "extract", "list", "verify", "inspect"):
        assert b"examples:\n  multidiff " in cli(*command.split(), "--help").stdout


def test_list_reports_members_and_target_sizes(cli, archive):
    listing = json.loads(cli("list", archive, "--json").stdout)
    assert [(entry["name"], entry["target"], entry["size"]) for entry in listing["members"]] == [
        (name, gpu, len(VARIANTS[name])) for name, gpu in zip(VARIANTS, ("gfx906", "gfx90a", "gfx942"), strict=True)
    ]
    assert sum(member["parent"] is None for member in listing["members"]) == 1
    assert all(sum(member["codecs"].values()) == member["size"] for member in listing["members"])
    assert 0.9 * listing["size"] < sum(listing["targets"].values()) < listing["size"]
    assert b"bytes,instructions,elf" in cli("list", archive).stdout


def test_summary_lists_unopened_archives_and_compressed_code(cli, tmp_path):
    with zipfile.ZipFile(tmp_path / "pkg.zip", "w") as archive:
        archive.writestr("a", "b")
    library = FIXTURES / "containers/size.fatbin"
    assert "vendor-compressed" not in cli("encode", library).stderr
    summary = cli("encode", library, "pkg.zip", "--fast", "-f").stderr
    assert "vendor-compressed" in summary and "--repack" in summary and "pkg.zip" in summary
    assert "vendor-compressed" not in cli("encode", library, "--repack", "-f").stderr
    assert b"equivalent but not byte for byte" in cli("list", "size.mdiff").stdout


def test_inspect_reads_wheels_and_finds_gaps(cli, tmp_path):
    library = builders.pad_bytes(builders.build_hip_bundle({"gfx90a": b"a" * 100, "gfx942": b"b" * 50}), 4096)
    library += builders.build_hip_bundle({"gfx90a": b"c" * 300})
    with zipfile.ZipFile(tmp_path / "pkg.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("../pkg/lib.so", library)
        wheel.write(FIXTURES / "containers/size.fatbin", "pkg/k.fatbin")
    report = json.loads(cli("inspect", "pkg.whl", SAMPLE / "cpu", "--json").stdout)
    usage = {entry.pop("target"): entry for entry in report["targets"]}
    assert usage["gfx90a"] == {
        "members": 2,
        "stored": 400,
        "unpacked": 400,
        "smallest": 100,
        "median": 100,
        "largest": 300,
    }
    assert usage["sm_80"]["stored"] < usage["sm_80"]["unpacked"] and "x86-64-v3" in usage
    assert [(gap["family"][:11], gap["unusable"]) for gap in report["gaps"]] == [("container 1", ["gfx942"])]
    assert b"WITH NOTHING COMPATIBLE" in cli("inspect", "pkg.whl").stdout
    assert os.listdir(tmp_path) == ["pkg.whl"]


def test_special_characters_in_names_round_trip_and_are_escaped(cli, tmp_path):
    names = ["with space", "a=b", "line\nbreak", "[red]<b>{x}%s", "\x1b[31mred", os.fsdecode(b"\xff\xfe"), "-dash", "é"]
    files = {name: os.fsencode(name) for name in names}
    write_tree(tmp_path, files)
    cli("encode", "-o", "odd.mdiff", "--", *names)
    cli("extract", "odd.mdiff", "-C", "out")
    assert read_tree(tmp_path / "out") == files
    printed = cli("list", "odd.mdiff").stdout + cli("extract", "odd.mdiff", "-fv").stderr.encode()
    assert (
        b"\x1b" not in printed
        and b"line\\nbreak" in printed
        and b"\\xff\\xfe" in printed
        and b"[red]<b>{x}%s" in printed
    )
    assert {member["name"] for member in json.loads(cli("list", "odd.mdiff", "--json").stdout)["members"]} == set(names)
    assert b"\\xe9" in cli("list", "odd.mdiff", env={**os.environ, "PYTHONIOENCODING": "ascii"}).stdout


def test_closed_or_full_stdout_exits_without_traceback(cli, archive):
    read_end, write_end = os.pipe()
    os.close(read_end)
    assert not cli("extract", archive, "a.o", "-c", stdout=write_end, status=141).stderr
    with open("/dev/full", "wb") as full:
        assert "stdout: No space left" in cli("extract", archive, "a.o", "-c", stdout=full, status=1).stderr


def run_on_terminal(arguments, cwd, **environment):
    primary, secondary = pty.openpty()
    fcntl.ioctl(secondary, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run(
        [sys.executable, *arguments], cwd=cwd, stdout=secondary, stderr=secondary, env=os.environ | environment
    )
    return os.read(primary, 1 << 16).decode()


def test_binary_output_to_terminal_is_refused(archive, tmp_path):
    assert "stdout is a terminal" in run_on_terminal(["-m", "multidiff", "extract", archive, "a.o", "-c"], tmp_path)


def test_progress_bar_is_shown_on_terminal(archive, tmp_path):
    script = "import multidiff.cli.feedback as f; f._SECONDS_BEFORE_BAR = 0; import multidiff.__main__"
    assert "verify:   0%" in run_on_terminal(["-c", script, "verify", archive], tmp_path)


def test_list_reports_truncated_archive_after_its_members(cli, archive, tmp_path):
    os.truncate(tmp_path / archive, (tmp_path / archive).stat().st_size - 10)
    process = cli("list", archive, status=1)
    assert b"gfx90a" in process.stdout and "damaged" in process.stderr


def test_errors_use_option_names_in_commands_and_parameter_names_in_python(cli, archive, tmp_path):
    stderr = cli("extract", archive, "--arch", "gfx90a,gfx1100", status=1).stderr
    assert "--allow-missing" in stderr and "allow_missing" not in stderr
    with multidiff.open(tmp_path / archive) as opened, pytest.raises(multidiff.SelectionError) as raised:
        opened.extract(tmp_path, "gfx90a,gfx1100")
    assert "allow_missing=True" in str(raised.value) and "--" not in str(raised.value)


def iter_string_literals(path):
    """Yield the string constants in the module `path`, except docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return (node.value for node in constants if isinstance(node.value, str))


def test_library_messages_contain_no_literal_option_names():
    modules = [path for path in (ROOT / "multidiff").rglob("*.py") if "core" not in path.relative_to(ROOT).parts]
    commands = [path for path in modules if path.parent.name == "cli" or path.name == "__main__.py"]
    literals = (text for path in commands for text in iter_string_literals(path))
    options = {text for text in literals if re.fullmatch(r"--[a-z-]+|-[a-zA-Z]", text)}
    assert {"--allow-missing", "-f"} <= options
    commands.append(ROOT / "multidiff/inspection/recommendation.py")  # It builds shell commands.
    # A literal without a space is an argument for another program.
    messages = [(path.name, text) for path in {*modules} - {*commands} for text in iter_string_literals(path)]
    assert [pair for pair in messages if " " in pair[1] and options & set(re.findall(r"[\w-]+", pair[1]))] == []
