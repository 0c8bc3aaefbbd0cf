"""Keeps a job's rows from running in a module that its worker imported before it was edited.

An importable function travels as its name, so such a worker would run the old code as the new.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any

from whimbrel import _core
from whimbrel._codec.functions import funcname
from whimbrel._codec.pickling import is_importable
from whimbrel._jobs.identity import Identified, of_function


class Pinned(Identified):
    """Arrives as the function itself, or raises where that is out of date."""

    def __init__(self, function: Callable[..., Any], definition: Any) -> None:
        self.__name__ = funcname(function)
        self._parts = function, definition, of_function(definition)
        self.identity = of_function(function)

    def __reduce__(self) -> tuple[Any, ...]:
        return _checked, self._parts


def pin(function: Any) -> Any:
    if isinstance(function, _core.native):
        return function
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    inner = getattr(inner, "__self__", inner)
    definition = inner if isinstance(inner, FunctionType | type) else type(inner)
    has_source = is_importable(definition) and _file_of(definition).endswith(".py")
    return Pinned(function, definition) if has_source else function


def _file_of(definition: Any) -> str:
    return getattr(sys.modules.get(definition.__module__), "__file__", None) or ""


def _checked(function: Any, definition: Any, identity: bytes) -> Any:
    # Code differs for harmless reasons too, such as an import hook in the client.
    if _changed_since_start(_file_of(definition)) and _identity_here(definition) != identity:
        raise RuntimeError(
            f"{_file_of(definition)} was edited, and this worker has another {definition.__qualname__} "
            "than the job has\n"
            "hint: client.restart() makes the workers import it anew; then retry the job with fn="
        )
    return function


_identity_here = functools.lru_cache(maxsize=64)(of_function)


def _changed_since_start(path: str) -> bool:
    try:
        with open("/proc/self/stat") as status:
            ticks = int(status.read().rpartition(")")[2].split()[19])
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        return os.stat(path).st_mtime > time.time() - age_s
    except OSError:
        return False
