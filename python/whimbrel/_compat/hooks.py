"""Changes the libraries that look for ``distributed``, for as long as something claims that.

A library is changed once the user has imported it, and is as it was when the last claim has gone.
"""

from __future__ import annotations

import os
import threading

from whimbrel import _imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeAlias

    # Makes a change, and returns what undoes it.
    Change: TypeAlias = Callable[[], Callable[[], None]]

_LIBRARIES = ("dask", "dask.array", "dask.bag", "xarray", "joblib")

_claims: set[object] = set()
_changes: dict[str, list[Change]] = {}
_undos: dict[Change, Callable[[], None]] = {}
_watched: set[str] = set()
_lock = threading.RLock()


def claim(owner: object) -> None:
    with _lock:
        _claims.add(owner)
        _settle()
    for library in _LIBRARIES:
        if library not in _watched:
            _imports.when_imported(library, lambda library=library: _adopt(library))  # type: ignore[misc]
            _watched.add(library)


def release(owner: object) -> None:
    with _lock:
        _claims.discard(owner)
        _settle()


def _adopt(library: str) -> None:
    # Outside the lock, since another thread may be importing a library, and will then want the lock.
    from whimbrel._compat.libraries import CHANGES

    changes = CHANGES[library]()
    with _lock:
        _changes.setdefault(library, changes)
        _settle()


def _settle() -> None:
    if _claims:
        for changes in _changes.values():
            _undos.update({change: change() for change in changes if change not in _undos})
    else:
        while _undos:
            _undos.popitem()[1]()


def _forward(*args: Any, _whimbrel_target: Any, **kwargs: Any) -> Any:
    return _whimbrel_target(*args, **kwargs)


def redirect(function: Any, ours: Callable[..., Any]) -> Change:
    """Has ``function(...)`` call ``ours(original, ...)``.

    The function itself changes, since libraries and scripts hold it under names of their own.
    """
    import inspect
    from functools import partial
    from types import FunctionType

    while function.__closure__ and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code, defaults = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = defaults
    signature = inspect.signature(function)

    def undo() -> None:
        function.__code__ = code
        function.__kwdefaults__ = defaults
        del function.__signature__

    def change() -> Callable[[], None]:
        function.__signature__ = signature
        function.__kwdefaults__ = {**(defaults or {}), "_whimbrel_target": partial(ours, original)}
        function.__code__ = _forward.__code__.replace(co_name=code.co_name)
        return undo

    return change


def put(table: dict[str, Any], name: str, ours: object) -> Change:
    """Sets an entry. If somebody else has replaced it by the end, theirs stays."""

    def change() -> Callable[[], None]:
        earlier = {name: table[name]} if name in table else {}
        table[name] = ours

        def undo() -> None:
            if table.get(name) is ours:
                del table[name]
                table.update(earlier)

        return undo

    return change


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
