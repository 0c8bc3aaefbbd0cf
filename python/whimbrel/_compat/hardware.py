"""What ``Client.benchmark_hardware`` runs in executors. Each gives bytes a second, by size."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

from whimbrel import _core
from whimbrel._executor.calls import encode_call
from whimbrel._steps import run_blocking

# The sizes of each kind, and the seconds to spend on each size, as in Dask.
PLANS = {
    "disk": (("1 kiB", "100 kiB", "1 MiB", "10 MiB", "100 MiB"), 1.0),
    "memory": (("2 kiB", "10 kiB", "100 kiB", "1 MiB", "10 MiB"), 0.2),
    "network": (("1 kiB", "10 kiB", "100 kiB", "1 MiB", "10 MiB", "50 MiB"), 1.0),
}


def disk(sizes: Iterable[str], seconds: float, dask_worker: Any) -> dict[str, float]:
    """Writes where the worker spills, each time through to the disk."""
    with tempfile.TemporaryFile(dir=dask_worker.local_directory) as file:

        def write(data: bytes) -> int:
            file.seek(0)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            return len(data)

        return _rates(write, sizes, seconds)


def memory(sizes: Iterable[str], seconds: float) -> dict[str, float]:
    return _rates(lambda data: len(data[:-1]), sizes, seconds)


def network(
    sizes: Iterable[str], seconds: float, partners: dict[str, str], dask_worker: Any
) -> dict[str, float]:
    """Sends bytes to the executor of this worker's partner, and back."""
    client = dask_worker.client
    [partner] = run_blocking(client._named_workers([partners[dask_worker.address]]))

    def echo(data: bytes) -> int:
        [(value, error)] = client._connection.call(
            [partner["contact"]], encode_call(_same, [data], {})
        ).wait()
        if error is not None:
            raise error
        return len(data) + len(_core.loads(value))

    # The first call dials.
    echo(b"")
    return _rates(echo, sizes, seconds)


def _same(data: bytes) -> bytes:
    return data


def _rates(move: Callable[[bytes], int], sizes: Iterable[str], seconds: float) -> dict[str, float]:
    rates = {}
    for size in sizes:
        data = os.urandom(_core.parse_size(size))
        start = time.perf_counter()
        moved = move(data)
        while (elapsed := time.perf_counter() - start) < seconds:
            moved += move(data)
        rates[size] = moved / elapsed
    return rates
