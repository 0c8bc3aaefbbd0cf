"""Refuses a Dask that is too old, before anything relies on what it lacks."""

from __future__ import annotations

import re

import dask

# Before it, `x.persist()` works only with the `distributed` package. `scripts/test-oldest-dask` tests it.
OLDEST_DASK = "2026.1.0"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def require_supported_dask() -> None:
    # A build from a checkout without tags counts from zero.
    if [1] < _numbers(dask.__version__) < _numbers(OLDEST_DASK):
        raise ImportError(
            f"Whimbrel needs Dask {OLDEST_DASK} or later, and {dask.__version__} is installed\n"
            "hint: pip install --upgrade dask"
        )
