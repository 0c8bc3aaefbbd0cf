"""Puts uploaded code in an executor's folder, and sees to it that nothing runs the code it replaces."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
import os
import pkgutil
import sys
import threading
import zipfile
import zipimport

from whimbrel import _core

# Workers with `processes=False` share one set of modules.
_lock = threading.RLock()


def store_file(folder: str, name: str, data: bytes, load: bool) -> None:
    """Writes the file. With ``load``, imports a module, or the top-level modules of an archive."""
    path = os.path.join(folder, name)
    stem, extension = os.path.splitext(name)
    with _lock:
        _write(path, data)
        _search_first(folder)
        if not load:
            return
        if extension in (".zip", ".egg", ".pyz"):
            # An importer remembers where each member lay in the archive.
            zipimport._zip_directory_cache.pop(path, None)  # type: ignore[attr-defined]
            for entry in [entry for entry in sys.path_importer_cache if _is_within(entry, path)]:
                del sys.path_importer_cache[entry]
            _search_first(path)
            _load([module.name for module in pkgutil.iter_modules([path]) if module.name != "__main__"])
        elif extension == ".py":
            _load([stem])


def store_directory(folder: str, name: str, archive: bytes, update_path: bool) -> None:
    """Unpacks the directory ``name``. Modules that came from an earlier copy are imported anew on use."""
    path = os.path.join(folder, name)
    with _lock, zipfile.ZipFile(io.BytesIO(archive)) as members:
        for member in members.namelist():
            _write(os.path.join(folder, member), members.read(member))
        _search_first(folder)
        if update_path:
            _search_first(path)
        for module_name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and _is_within(file, path):
                del sys.modules[module_name]
        _core.forget_functions()


def _write(path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(partial := f"{path}.{os.getpid()}.partial", "wb") as file:
        file.write(data)
    os.replace(partial, path)
    if path.endswith(".py"):
        # Cached bytecode passes for current if the size and the second of the last change are the same.
        with contextlib.suppress(FileNotFoundError):
            os.remove(importlib.util.cache_from_source(path))


def _search_first(path: str) -> None:
    sys.path[:] = [path, *(entry for entry in sys.path if entry != path)]
    importlib.invalidate_caches()


def _is_within(path: str, folder: str) -> bool:
    return f"{path}{os.sep}".startswith(f"{folder}{os.sep}")


def _load(names: list[str]) -> None:
    """A module that is imported already keeps its identity, so that those who hold it see the new code."""
    prefixes = tuple(f"{name}." for name in names)
    try:
        for submodule in [name for name in sys.modules if name.startswith(prefixes)]:
            parent, _, attribute = submodule.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(attribute, None)
            del sys.modules[submodule]
        for name in names:
            if name in sys.modules:
                importlib.reload(sys.modules[name])
            else:
                importlib.import_module(name)
    finally:
        _core.forget_functions()
