"""Lets a task that waits for other tasks leave its slot to them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from whimbrel import _core


@contextlib.contextmanager
def without_slot() -> Iterator[None]:
    """On a thread that holds no slot, it does nothing."""
    if not _core.holds_slot():
        yield
        return
    from whimbrel._executor.worker import rejoin, secede

    secede()
    try:
        yield
    except _core.Interrupted:
        # A task that is being stopped must not wait for a slot.
        raise
    except BaseException:
        rejoin()
        raise
    rejoin()
