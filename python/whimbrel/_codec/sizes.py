"""Estimates the memory of an object that is not serialised, in bounded time."""

from __future__ import annotations

import sys
from itertools import islice
from typing import Any

_SAMPLE = 8
_DEPTH = 3


def estimate_size(obj: Any, depth: int = _DEPTH) -> int:
    try:
        buffered = getattr(obj, "nbytes", None)
        if isinstance(buffered, int):
            return max(buffered, 0)
        size = sys.getsizeof(obj)
        parts = (
            obj if isinstance(obj, list | tuple | set | frozenset | dict) else getattr(obj, "__dict__", ())
        )
        if isinstance(parts, dict):
            parts = parts.values()
        if depth == 0 or not parts or isinstance(obj, type):
            return size
        sample = [estimate_size(part, depth - 1) for part in islice(parts, _SAMPLE)]
        return size + sum(sample) * len(parts) // len(sample)
    except Exception:  # Any of these may run the object's own code.
        return object.__sizeof__(obj)
