"""``install``: modules that answer to the names of ``distributed`` and its submodules."""

from __future__ import annotations

import importlib
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import whimbrel
from whimbrel import _imports
from whimbrel._compat import ALIAS_FOLDER, hooks

# Those that users and libraries import from. Each has every name that the stand-in knows.
SUBMODULES = frozenset(
    {
        *("actor", "cfexecutor", "client", "core", "event", "exceptions", "lock", "metrics", "multi_lock"),
        *("nanny", "queues", "scheduler", "security", "semaphore", "spans", "system", "threadpoolexecutor"),
        *("utils", "variable", "versions", "worker", "worker_client"),
        *("comm", "comm.addressing", "comm.core", "comm.registry"),
        *("deploy", "deploy.adaptive", "deploy.local", "deploy.spec", "deploy.ssh", "deploy.subprocess"),
        *("diagnostics", "diagnostics.plugin", "diagnostics.progressbar", "diagnostics.task_stream"),
    }
)
_ONLY_OURS = {
    *("CollectiveError", "Communicator", "Job", "MemoryLimitError", "SLURMCluster", "TimeLimitError"),
    *("__version__", "command", "install", "native"),
}
_PUBLIC = sorted(whimbrel._MODULES.keys() - _ONLY_OURS)

_lock = threading.RLock()


def install() -> None:
    """Makes ``import distributed`` and ``import dask.distributed`` give Whimbrel from now on.

    It holds in this process, in the children that ``multiprocessing`` starts, and in the executors
    that run this process's tasks. Call it before importing libraries that import ``distributed``.
    """
    with _lock:
        if _Finder in sys.meta_path:
            return
        if ALIAS_FOLDER not in sys.path:
            sys.path.insert(1, ALIAS_FOLDER)
        sys.meta_path.insert(0, _Finder)
        for name in [name for name in list(sys.modules) if name.startswith("distributed.")]:
            sys.modules.pop(name, None)
        sys.modules["distributed"] = ROOT
    if (base := sys.modules.get("dask.base")) is not None:
        vars(base)["_DISTRIBUTED_AVAILABLE"] = None
    if (front := sys.modules.get("dask.distributed")) is not None and "Client" in vars(front):
        importlib.reload(front)
    hooks.claim(install)
    _imports.when_imported("dask", _add_default_settings)
    _warn_of_earlier_imports()


def _add_default_settings() -> None:
    from whimbrel._compat.settings import add_defaults

    add_defaults()


def _warn_of_earlier_imports() -> None:
    def is_theirs(value: object) -> bool:
        if issubclass(type(value), ModuleType):
            return type(value) is not _Alias and vars(value).get("__name__") == "distributed"
        return callable(value) and str(getattr(value, "__module__", "")).startswith("distributed.")

    names = getattr(sys.modules.get("__main__"), "__dict__", {})
    if stale := [name for name, value in list(names.items()) if is_theirs(value)]:
        import warnings

        warnings.warn(
            f"these were imported before whimbrel.install(), and are still Dask's: {', '.join(stale)}\n"
            "hint: import them again",
            stacklevel=3,
        )


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> Any:
        from whimbrel._compat import internals

        if name == "__all__":
            return list(_PUBLIC)
        if name in _PUBLIC:
            return getattr(whimbrel, name)
        if f"{self.__name__}.{name}".partition(".")[2] in SUBMODULES:
            return importlib.import_module(f"{self.__name__}.{name}")
        if name in internals.NAMES:
            return internals.NAMES[name]()
        raise AttributeError(f"Whimbrel stands in for {self.__name__!r}, and has no {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        # Importing the submodule `worker_client` must not hide the function of that name.
        if not (type(value) is _Alias and name in _PUBLIC):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)

    def __dir__(self) -> list[str]:
        return [*vars(self), *self.__all__]


class _Finder:
    """Finds and loads the stand-ins."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, submodule = name.partition(".")
        if package != "distributed" or (submodule and submodule not in SUBMODULES):
            return None
        return ModuleSpec(name, cls, origin="whimbrel", is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> ModuleType:
        module = _Alias(spec.name, f"Whimbrel, standing in for {spec.name}.")
        vars(module).update(__spec__=spec, __path__=[], __package__=spec.name)
        return module

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        """Names are looked up as they are asked for."""


ROOT = _Finder.create_module(ModuleSpec("distributed", _Finder, origin="whimbrel", is_package=True))  # type: ignore[arg-type]
