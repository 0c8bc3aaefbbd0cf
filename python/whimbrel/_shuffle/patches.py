"""Puts Whimbrel's shuffles and rechunk in place of Dask's, for as long as something claims that.

Every client and executor imports this, so it imports nothing of Dask. Each kind of collection is
patched once the user has imported it.
"""

from __future__ import annotations

import os
import sys
import threading
from functools import partial

from whimbrel._imports import when_imported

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
    for package in _PATCHER_OF:
        _import_patcher(package)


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


def _import_patcher(package: str) -> None:
    if _claims and sys.modules.get(package) is not None:
        __import__(_PATCHER_OF[package])


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
for _package in _PATCHER_OF:
    when_imported(_package, partial(_import_patcher, _package))
