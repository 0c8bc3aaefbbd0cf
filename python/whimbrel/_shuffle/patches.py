"""Puts Whimbrel's shuffles and rechunk in place of Dask's, for as long as something claims that.

Every client and executor imports this, so it imports nothing of Dask. Each kind of collection is
patched once the user has imported it.
"""

from __future__ import annotations

import os
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_PATCHER_OF = {
    "dask.array": "whimbrel._shuffle.arrays",
    "dask.bag": "whimbrel._shuffle.bags",
    "dask.dataframe": "whimbrel._shuffle.frames",
}

_claims: set[object] = set()
# An owner, the name of its attribute, Dask's value and ours.
_patches: list[tuple[object, str, object, object]] = []
_lock = threading.RLock()


def claim(owner: object) -> None:
    with _lock:
        _claims.add(owner)
        _settle()
    for package, patcher in _PATCHER_OF.items():
        if sys.modules.get(package) is not None:
            __import__(patcher)


def release(owner: object) -> None:
    with _lock:
        _claims.discard(owner)
        _settle()


def offer(owner: object, name: str, ours: object) -> None:
    """Called by a patcher as its import ends, since that import may be what imports its package."""
    with _lock:
        _patches.append((owner, name, vars(owner)[name], ours))
        _settle()


def _settle() -> None:
    """What somebody else has replaced meanwhile stays."""
    for owner, name, theirs, ours in _patches:
        old, new = (theirs, ours) if _claims else (ours, theirs)
        if vars(owner).get(name) is old:
            setattr(owner, name, new)
    # It stays for good, because removing a finder could make another thread's import skip the next one.
    if _claims and _ImportWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _ImportWatcher)


class _ImportWatcher:
    """A finder that finds nothing itself, and imports a package's patcher once the package has been run."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _PATCHER_OF:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _WatchedLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _WatchedLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if _claims:
            __import__(_PATCHER_OF[module.__name__])


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
