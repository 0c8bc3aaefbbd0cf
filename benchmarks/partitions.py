"""How time and the client's memory grow with the partitions of a Dask collection.

    python benchmarks/partitions.py

Each figure comes from a fresh interpreter. A partition has the same size throughout.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import dask.array as da
import dask.datasets
from daemons import daemons, peak_resident_bytes
from layouts import check

import whimbrel


def transpose(partitions: int) -> None:
    side = round(partitions**0.5) * 20
    x = da.ones((side, side), chunks=20)
    check((x + x.T).sum().compute(), 2 * side * side)


def rechunk(partitions: int) -> None:
    x = da.ones((partitions, 4000), chunks=(1, -1))
    check(x.rechunk((-1, 4000 // partitions)).sum().compute(), partitions * 4000)


def shuffle(partitions: int) -> None:
    end = f"{2000 + partitions}-01-01"
    frame = dask.datasets.timeseries("2000-01-01", end, "1D", "1YS", dtypes={"id": int, "x": float}, seed=0)
    check(frame.shuffle("id").map_partitions(len).compute().sum(), len(frame))


def measure(workload: Callable[[int], None], partitions: int) -> tuple[float, int]:
    with daemons() as cluster, whimbrel.Client(scheduler_file=str(cluster.file)) as client:
        client.wait_for_workers(2)
        workload(20)
        before, began = peak_resident_bytes(os.getpid()), time.perf_counter()
        workload(partitions)
        return time.perf_counter() - began, peak_resident_bytes(os.getpid()) - before


def main() -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for workload, few in [(transpose, 4000), (rechunk, 100), (shuffle, 25)]:
            for partitions in (few, 10 * few):
                seconds, grown_bytes = fresh.submit(measure, workload, partitions).result()
                figures = f"{seconds:6.2f} s, client memory +{grown_bytes / 2**20:.1f} MiB"
                print(f"{workload.__name__:10}{partitions:7,} partitions {figures}")


if __name__ == "__main__":
    main()
