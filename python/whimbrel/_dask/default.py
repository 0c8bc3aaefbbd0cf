"""Keeps Whimbrel as Dask's default scheduler for as long as something claims that.

Importing Dask takes longer than starting a cluster, so a claim waits until the user does it.
"""

from __future__ import annotations

import os
import sys
import threading

from whimbrel._compat import hooks
from whimbrel._shuffle import patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from whimbrel._dask.settings import Replaced

# Oldest first, each with what it replaced, or `None` while Dask is not imported.
_claims: dict[object, Replaced | None] = {}
_lock = threading.RLock()


def claim(owner: object) -> None:
    hooks.claim(owner)
    patches.claim(owner)
    with _lock:
        _claims[owner] = None
        if _ImportWatcher not in sys.meta_path and "dask" not in sys.modules:
            sys.meta_path.insert(0, _ImportWatcher)
    if sys.modules.get("dask") is not None:
        _apply_claims()


def release(owner: object) -> None:
    """Restores what the claim replaced, or leaves that to the next claim if there is one."""
    hooks.release(owner)
    patches.release(owner)
    with _lock:
        if owner not in _claims:
            return
        owners = list(_claims)
        later = owners[owners.index(owner) + 1 :]
        if (replaced := _claims.pop(owner)) is None:
            return
        if later and (heir := _claims[later[0]]) is not None:
            heir.inherit(replaced)
        else:
            replaced.restore()


def _apply_claims() -> None:
    # Outside the lock, since another thread may be importing Dask, and will then want the lock.
    from whimbrel._dask.settings import replace_settings

    with _lock:
        for owner in [owner for owner, replaced in _claims.items() if replaced is None]:
            _claims[owner] = replace_settings()


class _ImportWatcher:
    """A finder that finds nothing itself, and applies the claims once ``dask`` has been run."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "dask":
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.submodule_search_locations is not None and spec.loader is not None:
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
            _apply_claims()


def _forget_parents_claims() -> None:
    global _lock
    _lock = threading.RLock()
    for owner in list(_claims):
        release(owner)


os.register_at_fork(after_in_child=_forget_parents_claims)
