"""What travels with a function beside its pickle: its name, and where the client finds modules."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
from typing import Any

from whimbrel._codec.witness import Fact, Witness

_added_folders: set[str] = set()
_path_lock = threading.Lock()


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
    """Each starts with "?" if it does not exist. The last is the working directory, or empty."""
    folders = dict.fromkeys(os.path.normpath(os.path.join(here, entry)) for entry in path)
    marked = [f if os.path.exists(f) else f"?{f}" for f in folders if os.path.isabs(f)]
    return b"\0".join(map(os.fsencode, (*marked, here)))


@functools.lru_cache(maxsize=64)
def extend_path(context: bytes) -> None:
    """Adds the client's folders that exist here too.

    If all do, and it has this standard library, they go where the client has them, so that a name means
    the same module on both sides. Otherwise they go last, after what is installed here.
    """
    if b"/whimbrel/_compat/path" in context:
        # The client has called `whimbrel.install()`, so its tasks may import `distributed`.
        from whimbrel._compat.alias import install

        install()
    *marked, here = map(os.fsdecode, context.split(b"\0"))
    folders = [folder.removeprefix("?") for folder in marked]
    is_alike = os.path.dirname(os.__file__) in folders and all(
        folder.startswith("?") or os.path.exists(folder) for folder in marked
    )
    with _path_lock:
        path = list(sys.path)
        # With `processes=False` it is this very path.
        if is_alike and context != search_path():
            _merge(path, folders)
        for folder in (*folders, here):
            if folder not in path and os.path.exists(folder):
                path.append(folder)
        _added_folders.update(folder for folder in path if folder not in sys.path)
        sys.path[:] = path
    importlib.invalidate_caches()


def _merge(path: list[str], folders: list[str]) -> None:
    """Puts each folder before the one that follows it in `folders`. This process's own keep their places."""
    following = None
    for folder in reversed(folders):
        if folder in path and folder in _added_folders:
            path.remove(folder)
        if folder not in path:
            if not os.path.exists(folder):
                continue
            path.insert(len(path) if following is None else path.index(following), folder)
        following = folder
