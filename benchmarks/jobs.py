"""A job beside the same `map`, on daemons with a state directory, and what its rows cost the scheduler."""

import argparse
import time
from collections.abc import Callable
from typing import Any, TypeVar

from daemons import daemons, peak_resident_bytes, resident_bytes

from whimbrel import Client

T = TypeVar("T")
MIB = 1 << 20


def timed(work: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    value = work()
    return time.perf_counter() - start, value


def small_rows(count: int) -> None:
    def increment(row: int) -> int:
        return row + 1

    def fail(row: int) -> None:
        raise ValueError(f"row {row} is bad")

    rows, expected = range(count), list(range(1, count + 1))
    with daemons(journal=True) as cluster, Client(scheduler_file=str(cluster.file)) as client:
        client.wait_for_workers(2)
        client.job("warm", increment, range(100)).to_pandas()

        def run(name: str, function: Callable[[int], Any]) -> Any:
            return client.job(name, function, rows).wait()

        mapped, values = timed(lambda: client.gather(client.map(increment, rows)))
        assert values == expected
        first, info = timed(lambda: run("first", increment))
        assert info["finished"] == count
        print(
            f"map {count / mapped:,.0f} tasks/s, job {count / first:,.0f} rows/s: {mapped / first:.2f} times"
        )
        print(f"calling it again: {timed(lambda: run('first', increment))[0]:.2f} s")
        for label, read in {
            "to_pandas": lambda: list(client.jobs["first"].to_pandas().result),
            "futures": lambda: client.gather(client.jobs["first"].futures),
        }.items():
            took, values = timed(read)
            assert values == expected
            print(f"{label}: {took:.2f} s")

        # What running rows take is used again by each job, so only what finished rows keep adds up.
        before = resident_bytes(cluster.scheduler.pid)
        for number in range(5):
            run(f"more-{number}", increment)
        print(f"a finished row: {(resident_bytes(cluster.scheduler.pid) - before) / (5 * count):.0f} bytes")

        failing = count // 10
        client.job("failing", fail, range(failing)).wait()
        took, causes = timed(lambda: client.errors("failing"))
        assert [cause.count for cause in causes] == [failing]
        print(f"errors of {failing:,}: {took:.3f} s")


def large_rows(count: int) -> None:
    with daemons(journal=True) as cluster, Client(scheduler_file=str(cluster.file)) as client:
        client.wait_for_workers(2)
        took, info = timed(lambda: client.job("large", bytes, [64 * MIB] * count).wait())
        assert info["finished"] == count
        peak = peak_resident_bytes(cluster.scheduler.pid) / MIB
        print(
            f"{count} results of 64 MiB: {64 * count / took:.0f} MiB/s; the scheduler's peak: {peak:.0f} MiB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--large-rows", type=int, default=16)
    arguments = parser.parse_args()
    small_rows(arguments.rows)
    large_rows(arguments.large_rows)
