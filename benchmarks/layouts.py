"""Times the Python client on each layout of a cluster, beside Dask's daemons, in one run.

    python benchmarks/layouts.py [--repeat 5] [--layouts local,daemons,journal,dask]

Every layout has two workers of one thread, and every run a fresh cluster.
"""

import argparse
import contextlib
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from daemons import daemons

# Dask gets fewer tasks, so that each of its runs takes seconds too.
TASKS = {"local": 400_000, "daemons": 400_000, "journal": 400_000, "dask": 2_000}


def inc(x: int) -> int:
    return x + 1


def by_map(client: Any, start: int, n: int) -> int:
    total: int = sum(client.gather(client.map(inc, range(start, start + n), pure=False)))
    check(total, n * start + n * (n + 1) // 2)
    return n


def by_submit(client: Any, start: int, n: int) -> int:
    n //= 2
    check(
        sum(client.gather([client.submit(inc, i) for i in range(start, start + n)])),
        n * start + n * (n + 1) // 2,
    )
    return n


def one_at_a_time(client: Any, start: int, n: int) -> int:
    n = min(n // 10, 3000)
    for i in range(start, start + n):
        check(client.submit(inc, i, pure=False).result(), i + 1)
    return n


WORKLOADS: dict[str, Callable[[Any, int, int], int]] = {
    "map": by_map,
    "submit": by_submit,
    "one at a time": one_at_a_time,
}


def check(got: int, expected: int) -> None:
    if got != expected:
        raise SystemExit(f"wrong answer: {got}, not {expected}")


@contextlib.contextmanager
def connect(layout: str) -> Iterator[Any]:
    api = importlib.import_module("distributed" if layout == "dask" else "whimbrel")
    with contextlib.ExitStack() as stack:
        if layout == "local":
            client = api.Client(n_workers=2, threads_per_worker=1, dashboard_address=None)
        else:
            program = "dask" if layout == "dask" else "whimbrel"
            cluster = stack.enter_context(daemons(program, journal=layout == "journal"))
            client = api.Client(scheduler_file=str(cluster.file))
        stack.enter_context(client).wait_for_workers(2)
        yield client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--layouts", default=",".join(TASKS))
    args = parser.parse_args()
    layouts = args.layouts.split(",")
    rates: dict[tuple[str, str], list[float]] = {}
    for _ in range(args.repeat):
        for layout in layouts:
            with connect(layout) as client:
                by_map(client, 0, TASKS[layout] // 10)
                for offset, (name, workload) in enumerate(WORKLOADS.items(), 1):
                    began = time.perf_counter()
                    tasks = workload(client, offset * 10**7, TASKS[layout])
                    rates.setdefault((name, layout), []).append(tasks / (time.perf_counter() - began))
    print(f"{'tasks/s, median':16}" + "".join(f"{layout:>12}" for layout in layouts))
    for name in WORKLOADS:
        print(
            f"{name:16}" + "".join(f"{statistics.median(rates[name, layout]):12,.0f}" for layout in layouts)
        )


if __name__ == "__main__":
    main()
