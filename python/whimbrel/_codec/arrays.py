"""Pickles NumPy arrays as one buffer each, whatever their strides, without importing NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def reduce_array(array: Any, writable: Callable[[Any], object]) -> Any:
    """Only an array with gaps is copied, and only a read-only broadcast arrives read-only."""
    dtype = array.dtype
    if dtype.hasobject or array.nbytes == 0:
        return NotImplemented
    if dtype.isbuiltin == 1:
        dtype = dtype.char
    if array.flags.c_contiguous:
        return type(array), (array.shape, dtype, writable(array.reshape(-1).view("u1")))

    repeats = [step == 0 and length > 1 for step, length in zip(array.strides, array.shape, strict=True)]
    distinct = array[tuple(slice(1 if repeated else None) for repeated in repeats)]
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    packed = distinct.transpose(axes)
    if not packed.flags.c_contiguous:
        packed = packed.copy()
    strides = [0] * array.ndim
    step = array.itemsize
    for axis in reversed(axes):
        if not repeats[axis]:
            strides[axis] = step
            step *= array.shape[axis]
    args = array.shape, dtype, writable(packed.reshape(-1).view("u1")), 0, tuple(strides)
    if any(repeats) and not array.flags.writeable:
        # One write would change a whole row.
        return _read_only, (type(array), *args)
    return type(array), args


def _read_only(cls: Any, *args: object) -> Any:
    array = cls(*args)
    array.flags.writeable = False
    return array
