"""Checks users' ids and numbers, and turns the extension's buffers into arrays."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]

_INT64_MAX = 2**63 - 1
_UINT32_MAX = 2**32 - 1


def as_ids(values: Any, name: str) -> Ids:
    """Takes any sequence of integers, and makes no copy of an array of ``int64``."""
    if isinstance(values, Iterable) and not (isinstance(values, Sequence) or hasattr(values, "__array__")):
        values = list(values)
    array = np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not the shape {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        hint = "for a mask, give numpy.flatnonzero(mask)" if array.dtype == bool else "ids fit int64"
        raise TypeError(f"{name} must be integer node ids, not {array.dtype}\nhint: {hint}")
    if array.size and array.dtype.kind == "u" and int(array.max()) > _INT64_MAX:
        raise ValueError(f"{name} has the id {array.max()}, which does not fit int64")
    return np.require(array, np.int64, ["C", "A"])


def as_count(value: Any, name: str, least: int = 0, most: int = _UINT32_MAX) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= (count := operator.index(value)) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {count}")
    return count


def as_fanout(value: Any) -> int | None:
    """None is all edges."""
    count = as_count(value, "a fanout (-1 is all edges)", least=-1)
    return None if count == -1 else count


def as_seed(value: Any) -> int:
    return as_count(value, "seed", most=2**64 - 1)


def ids_in(buffer: memoryview) -> Ids:
    return np.frombuffer(buffer, np.int64)


def array_in(buffer: memoryview, dtype: str, shape: Sequence[int]) -> NDArray[Any]:
    return np.frombuffer(buffer, dtype).reshape(shape)
