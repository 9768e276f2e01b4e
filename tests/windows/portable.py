"""A pytest plug-in that skips the tests that cannot run on Windows: `pytest -p tests.windows.portable`.

Tests that need a compiler or another external program skip themselves, because the plug-in reduces PATH.
"""

import os
import platform
import signal
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent.parent
_LINUX_ONLY_FILES = (
    "bed",
    "core/compiler",
    "core/loader",
    "core/test_c_interface.py",
    "releasing",
    "runtime/targets/test_native.py",
    "test_fuzz.py",
)
_PATH_ERROR_COMMANDS = (
    "encode absent",
    "encode /dev",
    "encode in -o no/",
    "encode in/a.o -f",
    "encode in -f",
    "extract absent",
    "extract k.mdiff -C in/",
    "inspect absent",
)
_LINUX_ONLY_TESTS = {
    "it creates a file name that Windows does not allow": (
        "test_each_family_gets_its_most_specific_code",
        "test_kpack_files_are_filtered_individually_and_follow_their_library",
        "test_kpack_files_of_one_processor_are_all_selected",
        "test_names_keep_their_bytes_in_any_locale",
        "test_special_characters_in_names_round_trip_and_are_escaped",
        "test_member_names_are_distinct_and_valid_on_windows",
        'test_a_record_row_is_updated_reversibly_in_any_spelling[demo/"k"',
        "test_a_record_row_is_updated_reversibly_in_any_spelling[demo/two",
    ),
    "it expects Linux's error messages or line endings": (
        "test_commands_accept_base_option",
        "test_help_and_version",
        *(f"test_errors_name_the_file_and_the_cause[{arguments}" for arguments in _PATH_ERROR_COMMANDS),
    ),
    "it needs sparse files": ("test_long_zero_runs_are_extracted_as_holes",),
    "it needs fork, or signals": ("test_child_forked", "test_signal_preserves_existing"),
    "it needs /proc or /dev": (
        "test_cache_falls_back_to_private",
        "test_leases_share_one_descriptor",
        "test_closed_or_full_stdout_exits_without_traceback",
    ),
    "it needs permission bits": (
        "test_cache_writable_by_another_user_is_not_used",
        "test_untrusted_directory_is_reported",
        "test_command_reports_untrusted",
        "test_cache_is_private_under_any_umask",
        "test_extraction_honours_the_umask",
        "test_merge_preserves_labels_modes_and_empty_directories",
        "test_name_collision_is_an_error[modes]",
    ),
}


class _MissingModule:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        pytest.skip(f"it needs {self._name}")


def pytest_configure():
    """Remove compilers from PATH: they would build for Windows, and the tests expect ELF files."""
    os.environ["PATH"] = os.pathsep.join([sys.base_prefix, os.path.join(os.environ["SYSTEMROOT"], "System32")])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Let test modules import Linux-only modules, and skip only the tests that use them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("fcntl", "grp", "pty", "pwd", "resource", "termios"):
            patch.setitem(sys.modules, name, _MissingModule(name))
        for name in ("getuid", "geteuid"):
            patch.setattr(os, name, lambda: 1, raising=False)
        patch.setattr(os, "uname", platform.uname, raising=False)
        for name in ("SIGHUP", "SIGKILL", "SIGXCPU"):
            patch.setattr(signal, name, None, raising=False)
        return (yield)


@contextmanager
def _skip_if_linux_only():
    """Skip a test whose own code uses a Linux-only API. The same use in multidiff fails the test."""
    try:
        yield
    except ValueError as error:
        if "preexec_fn" in str(error):
            pytest.skip("it needs preexec_fn")
        raise
    except AttributeError as error:
        if error.obj in (os, signal) and Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(
            TESTS
        ):
            pytest.skip(f"it needs {error.name}")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _skip_if_linux_only():
        return (yield)


def pytest_ignore_collect(collection_path):
    return any(collection_path.is_relative_to(TESTS / name) for name in _LINUX_ONLY_FILES) or None


def pytest_collection_modifyitems(items):
    for item in items:
        for reason, names in _LINUX_ONLY_TESTS.items():
            if item.name.startswith(names):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with _skip_if_linux_only():
        return (yield)


@pytest.fixture(autouse=True)
def _skip_on_symlink(monkeypatch, tmp_path):
    """Most users cannot create symlinks, and Wine only pretends to. `tmp_path` tries one, so it is set up first."""
    monkeypatch.setattr(os, "symlink", lambda *_, **__: pytest.skip("it creates a symbolic link"))
