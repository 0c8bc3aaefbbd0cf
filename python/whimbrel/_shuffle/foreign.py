"""Keeps Dask's own ``disk`` and ``p2p`` shuffles off the cluster.

One that was put in a graph before there was a client has escaped the patches. On disk it would lose
rows between hosts with no error, and ``p2p`` needs the workers of ``distributed``.
"""

from __future__ import annotations

import sys
from typing import Any

_STORES = ("partd-", "zpartd-")


def vet_shuffles(tasks: dict[Any, Any]) -> dict[Any, Any]:
    """``tasks``, with such shuffles replaced. It raises for one that cannot be."""
    if "partd" in sys.modules and any(map(is_disk_store, tasks)):
        if "dask.bag" in sys.modules:
            from whimbrel._shuffle.bags import replace_disk_shuffles

            tasks = replace_disk_shuffles(tasks)
        _refuse("disk", next(filter(is_disk_store, tasks), None))
    if "distributed.shuffle" in sys.modules:
        _refuse("p2p", next(filter(_is_p2p_barrier, tasks), None))
    return tasks


def is_disk_store(key: Any) -> bool:
    return type(key) is tuple and len(key) == 1 and str(key[0]).startswith(_STORES)


def _is_p2p_barrier(key: Any) -> bool:
    return type(key) is str and key.startswith("shuffle-barrier-")


def _refuse(method: str, key: Any) -> None:
    if key is not None:
        raise NotImplementedError(
            f"the graph holds a {method!r} shuffle ({key!r}), which cannot run on this cluster\n"
            "hint: start the Client before building the collection"
        )
