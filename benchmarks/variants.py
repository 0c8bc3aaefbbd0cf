"""Whether the speed of small tasks is general: each workload in other layouts, and with other calls.

    python benchmarks/variants.py [--repeat 3] [--engine whimbrel]

The plain form is a local cluster of two workers with one thread each, a function of the script and one
integer. Each variant changes one thing, and is given as a share of the plain rate.
"""

import argparse
import contextlib
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from daemons import daemons

FRESH = itertools.count(10**8, 10**8)


def add(*terms: int) -> int:
    return sum(terms, 1)


def add_keywords(*terms: int, step: int, label: str) -> int:
    return sum(terms, step)


def add_arrays(*terms: Any) -> int:
    return sum([term if type(term) is int else term.item(0) for term in terms], 1)


def adder(step: int) -> Callable[..., int]:
    return lambda *terms: sum(terms, step)


class Variant(NamedTuple):
    function: Callable[..., int] = add
    keywords: dict[str, Any] | None = None
    has_arrays: bool = False
    has_daemons: bool = False
    threads: int = 1

    def items(self, start: int, count: int) -> Any:
        numbers = range(start, start + count)
        return list(np.repeat(numbers, 8).reshape(-1, 8)) if self.has_arrays else numbers


VARIANTS = {
    "plain": Variant(),
    "daemons": Variant(has_daemons=True),
    "4 threads": Variant(threads=4),
    "closure": Variant(adder(1)),
    "keywords": Variant(add_keywords, {"step": 1, "label": "fit"}),
    "arrays": Variant(add_arrays, has_arrays=True),
}


# Each gives how many tasks it ran, and the sum of its results, to which each task has added one.
def by_map(client: Any, function: Any, items: Any, keywords: dict[str, Any]) -> tuple[int, int]:
    return len(items), sum(client.gather(client.map(function, items, pure=False, **keywords)))


def by_submit(client: Any, function: Any, items: Any, keywords: dict[str, Any]) -> tuple[int, int]:
    return len(items), sum(client.gather([client.submit(function, item, **keywords) for item in items]))


def by_chain(client: Any, function: Any, items: Any, keywords: dict[str, Any]) -> tuple[int, int]:
    total = 0
    for start in range(0, len(items), 1000):
        last = 0
        for item in items[start : start + 1000]:
            last = client.submit(function, last, item, pure=False, **keywords)
        total += client.gather(last)
    return len(items), total


def by_tree(client: Any, function: Any, items: Any, keywords: dict[str, Any]) -> tuple[int, int]:
    level = client.map(function, items, pure=False, **keywords)
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [client.submit(function, *pair, pure=False, **keywords) for pair in pairs]
    return 2 * len(items) - 1, level[0].result()


WORKLOADS = {"map": by_map, "submit": by_submit, "chain": by_chain, "tree": by_tree}


def rate(client: Any, workload: Callable[..., tuple[int, int]], variant: Variant) -> float:
    """Tasks a second, at the first size that lasts half a second, after a warm-up."""
    for count in (256 << 2 * step for step in itertools.count()):
        start = next(FRESH)
        items, began = variant.items(start, count), time.perf_counter()
        tasks, total = workload(client, variant.function, items, variant.keywords or {})
        took = time.perf_counter() - began
        if total != sum(range(start, start + count), tasks):
            raise SystemExit(f"{workload.__name__} gave a wrong answer")
        if took >= 0.5 and count > 256:
            break
    return tasks / took


@contextlib.contextmanager
def connect(engine: str, variant: Variant) -> Iterator[Any]:
    api = importlib.import_module(engine)
    with contextlib.ExitStack() as stack:
        if variant.has_daemons:
            cluster = stack.enter_context(daemons("whimbrel" if engine == "whimbrel" else "dask"))
            client = api.Client(scheduler_file=str(cluster.file))
        else:
            client = api.Client(n_workers=2, threads_per_worker=variant.threads, dashboard_address=None)
        stack.enter_context(client).wait_for_workers(2)
        client.run(lambda: np.ndim(0))
        yield client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--engine", choices=["whimbrel", "distributed"], default="whimbrel")
    args = parser.parse_args()
    rates: dict[tuple[str, str], list[float]] = {}
    for _, (column, variant) in itertools.product(range(args.repeat), VARIANTS.items()):
        with connect(args.engine, variant) as client:
            for row, workload in WORKLOADS.items():
                rates.setdefault((row, column), []).append(rate(client, workload, variant))
    print(" " * 8 + "".join(f"{column:>12}" for column in VARIANTS))
    for row in WORKLOADS:
        plain, *others = [statistics.median(rates[row, column]) for column in VARIANTS]
        print(f"{row:8}{plain:10,.0f}/s" + "".join(f"{other / plain:12.2f}" for other in others))


if __name__ == "__main__":
    main()
