"""Discovering the core's modules, and computing the object cache key of each from its dependencies."""

import enum
import functools
import hashlib
import importlib
import importlib.metadata
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

from multidiff.core.language.functions import Function, Role

CORE = Path(__file__).resolve().parent.parent
ROOT = CORE.parent.parent
_IMPORT = re.compile(r"^\s*from (multidiff\.core[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
# These files only link object files, so a change to them invalidates none.
_LINKER_FILES = ("__main__.py", "linking.py", "products.py")


def get_root_functions(module: ModuleType) -> list[Function]:
    """Return the kernels and C functions that `module` defines, which are callable from outside it."""
    functions = dict.fromkeys(item for item in vars(module).values() if isinstance(item, Function))
    defined_here = (function for function in functions if function.source.__module__ == module.__name__)
    return [function for function in defined_here if function.role in (Role.KERNEL, Role.C_FUNCTION)]


def find_root_functions() -> dict[str, list[Function]]:
    paths = (path.relative_to(ROOT).with_suffix("") for path in sorted(CORE.rglob("[a-z]*.py")))
    names = (".".join(path.parts) for path in paths if "compiler" not in path.parts)
    return {name: roots for name in names if (roots := get_root_functions(importlib.import_module(name)))}


@functools.cache
def _read_source(module: str) -> str:
    return Path(str(importlib.import_module(module).__file__)).read_text()


@functools.cache
def _find_direct_imports(module: str) -> set[str]:
    modules = set()
    for origin, names in _IMPORT.findall(_read_source(module)):
        for name in re.findall(r"(\w+)(?: as \w+)?", re.sub("#.*", "", names)):
            is_module = ROOT.joinpath(*origin.split("."), f"{name}.py").is_file()
            modules.add(f"{origin}.{name}" if is_module else origin)
    return modules


def _find_transitive_imports(module: str) -> set[str]:
    modules, pending = {module}, [module]
    while pending:
        new_modules = _find_direct_imports(pending.pop()) - modules
        modules |= new_modules
        pending += new_modules
    return modules


def _extract_constant_data(value: object) -> object:
    """Return the data in `value` that could be compiled in, in a form whose `repr` is the same in every process."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, enum.EnumMeta):
        return _extract_constant_data({name: member.value for name, member in value.__members__.items()})  # type: ignore[var-annotated]
    if type(value).__module__.startswith("multidiff.runtime") and not isinstance(value, tuple | enum.Enum):
        return _extract_constant_data(getattr(value, "__dict__", None))
    if isinstance(value, dict):
        return _extract_constant_data(list(value.items()))
    if isinstance(value, tuple | list):
        return [_extract_constant_data(item) for item in value]
    return value if isinstance(value, int | str | bytes | np.integer | enum.Enum) else None


def _list_constants(module: str) -> Iterator[tuple[str, object]]:
    """Yield the constants of `module`, including those from the runtime, which affect the cache key by value only."""
    for name, value in vars(importlib.import_module(module)).items():
        if isinstance(value, ModuleType) and value.__name__.startswith("multidiff.runtime"):
            for attribute in sorted(set(re.findall(rf"(?<![\w.]){name}\.(\w+)", _read_source(module)))):
                yield attribute, getattr(value, attribute, None)
        elif not name.startswith("__") and not isinstance(value, ModuleType):
            yield name, value


@functools.cache
def _hash_module(module: str) -> bytes:
    constants = [(name, _extract_constant_data(value)) for name, value in _list_constants(module)]
    # The checkout's path is in some constants but in no object file, so checkouts can share the object cache.
    description = repr((module, _read_source(module), constants)).replace(str(ROOT), "")
    return hashlib.sha256(description.encode()).digest()


@functools.cache
def _hash_compiler() -> bytes:
    versions = (importlib.metadata.version("numba"), sys.version_info[:2])
    texts = [path.read_text() for path in sorted((CORE / "compiler").glob("*.py")) if path.name not in _LINKER_FILES]
    language = [
        _hash_module(f"multidiff.core.language.{path.stem}") for path in sorted(CORE.glob("language/[a-z]*.py"))
    ]
    return hashlib.sha256(repr((versions, texts, language)).encode()).digest()


def compute_cache_key(module: str, *settings: object) -> str:
    digests = [_hash_module(item) for item in sorted(_find_transitive_imports(module))]
    return hashlib.sha256(repr((module, settings, digests, _hash_compiler())).encode()).hexdigest()[:24]


def list_imported_files() -> list[Path]:
    """Return every file of the package that this process has imported. After a build, the core depends on these."""
    modules = [module for name, module in sys.modules.items() if name.startswith("multidiff.")]
    return sorted(Path(module.__file__).resolve() for module in modules if module.__file__)
