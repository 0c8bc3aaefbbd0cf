"""Lets a task hand a script's functions and classes to ``multiprocessing``, which pickles them by name."""

from __future__ import annotations

import functools
import sys
from types import FunctionType
from typing import Any

from whimbrel._codec import pickling

_DEFINITIONS = (FunctionType, type, functools._lru_cache_wrapper)


def install() -> None:
    """Sends by value only what ``multiprocessing`` would have refused."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(_: object, obj: Any) -> Any:
    if not issubclass(type(obj), _DEFINITIONS):
        return NotImplemented
    found: Any = sys.modules.get(obj.__module__)
    for part in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    if found is obj:
        return NotImplemented
    chunks, buffers = pickling.dump(obj)
    return _load, (b"".join(chunks), [bytearray(buffer) for buffer in buffers])


def _load(data: bytes, buffers: list[bytearray]) -> Any:
    # A spawned child may send back an instance of a class that it got this way.
    install()
    return pickling.load(data, [memoryview(buffer) for buffer in buffers])
