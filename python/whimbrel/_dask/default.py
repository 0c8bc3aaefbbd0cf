"""Keeps Whimbrel as Dask's default scheduler for as long as something claims that.

Importing Dask takes longer than starting a cluster, so a claim waits until the user does it.
"""

from __future__ import annotations

import os
import sys
import threading

from whimbrel._compat import hooks
from whimbrel._imports import when_imported
from whimbrel._shuffle import patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from whimbrel._dask.settings import Replaced

# Oldest first, each with what it replaced, or `None` while Dask is not imported.
_claims: dict[object, Replaced | None] = {}
_lock = threading.RLock()


def claim(owner: object) -> None:
    hooks.claim(owner)
    patches.claim(owner)
    with _lock:
        _claims[owner] = None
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
    if not _claims:
        return
    # Outside the lock, since another thread may be importing Dask, and will then want the lock.
    from whimbrel._dask.settings import replace_settings

    with _lock:
        for owner in [owner for owner, replaced in _claims.items() if replaced is None]:
            _claims[owner] = replace_settings()


def _forget_parents_claims() -> None:
    global _lock
    _lock = threading.RLock()
    for owner in list(_claims):
        release(owner)


when_imported("dask", _apply_claims)
os.register_at_fork(after_in_child=_forget_parents_claims)
