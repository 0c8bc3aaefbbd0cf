"""What travels with a function beside its pickle: its name, and where the client finds modules."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from typing import Any

from whimbrel._codec.witness import Fact, Witness


def funcname(function: Any) -> str:
    """The name that starts a task's key, as in Dask."""
    while isinstance(function, functools.partial):
        function = function.func
    cls: Any = type(function)
    if "toolz" in cls.__module__ and cls.__name__ == "curry":
        return str(function.func_name)[:50]
    if "multipledispatch" in cls.__module__ and cls.__name__ == "Dispatcher":
        return str(function.name)[:50]
    if "numpy" in cls.__module__ and cls.__name__ == "vectorize":
        return f"vectorize_{funcname(function.pyfunc)}"[:50]
    name = getattr(function, "__name__", None)
    if not isinstance(name, str):
        # The default `repr` holds an address, which would give each instance its own key.
        described = cls.__repr__ is not object.__repr__ or cls.__str__ is not object.__str__
        name = str(function) if described else cls.__name__
    return "lambda" if name == "<lambda>" else name[:50]


def describe(function: Any) -> tuple[str, bytes, list[Fact] | None, bool]:
    """Its name, its context, proof that it is unchanged, and whether tasks may share one copy."""
    witness = Witness(function, is_copy=False)
    return funcname(function), search_path(), witness.facts, witness.shareable


def is_shareable(obj: Any) -> bool:
    return Witness(obj, is_copy=False).shareable


def witness_of_copy(function: Any) -> list[Fact] | None:
    return Witness(function, is_copy=True).facts


def search_path() -> bytes:
    """The folders where this process finds modules, as absolute paths."""
    here = ""
    with contextlib.suppress(OSError):
        here = os.getcwd()
    return _join_folders(tuple(entry for entry in sys.path if isinstance(entry, str)), here)


@functools.lru_cache(maxsize=1)
def _join_folders(path: tuple[str, ...], here: str) -> bytes:
    folders = (os.path.normpath(os.path.join(here, entry)) for entry in (*path, here))
    return b"\0".join(os.fsencode(folder) for folder in dict.fromkeys(folders) if os.path.isabs(folder))


@functools.lru_cache(maxsize=64)
def extend_path(context: bytes) -> None:
    """Appends the client's folders that exist here too, so that what is installed here goes first."""
    if b"/whimbrel/_compat/path" in context:
        # The client has called `whimbrel.install()`, so its tasks may import `distributed`.
        from whimbrel._compat.alias import install

        install()
    folders = (os.fsdecode(folder) for folder in context.split(b"\0"))
    sys.path.extend([folder for folder in folders if folder not in sys.path and os.path.exists(folder)])
    importlib.invalidate_caches()
