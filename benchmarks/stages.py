"""Where the time of one small task goes: the CPU time of each part during a map, on daemons.

python benchmarks/stages.py [--tasks 2000000]
"""

import argparse
import os
import threading
import time
from collections import Counter
from pathlib import Path

from daemons import Daemons, daemons

from whimbrel import Client

MAP_TASKS = 250_000


def inc(x: int) -> int:
    return x + 1


def thread_seconds(pid: int) -> dict[tuple[int, str], float]:
    """By each thread's id and name."""
    return {
        (int(thread.name), (thread / "comm").read_text().strip()): nanoseconds / 1e9
        for thread in Path(f"/proc/{pid}/task").iterdir()
        for nanoseconds in [int((thread / "schedstat").read_text().split()[0])]
    }


def spent(cluster: Daemons, executors: list[int]) -> dict[str, float]:
    client, scheduler = thread_seconds(os.getpid()), thread_seconds(cluster.scheduler.pid)
    caller = sum(seconds for (thread, _), seconds in client.items() if thread == threading.get_native_id())
    history = sum(seconds for (_, name), seconds in scheduler.items() if name == "whimbrel-watch")
    return {
        "the client's link": sum(client.values()) - caller,
        "the scheduler": sum(scheduler.values()) - history,
        "the dashboard's history": history,
        "the workers": sum(sum(thread_seconds(worker.pid).values()) for worker in cluster.workers),
        "the executors": sum(sum(thread_seconds(pid).values()) for pid in executors),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=2_000_000)
    rounds = max(1, parser.parse_args().tasks // MAP_TASKS)
    with daemons() as cluster, Client(scheduler_file=str(cluster.file)) as client:
        client.wait_for_workers(2)
        client.gather(client.map(inc, range(MAP_TASKS), pure=False))
        executors = list(client.run(os.getpid).values())
        before, began = spent(cluster, executors), time.perf_counter()
        stages: Counter[str] = Counter()
        for _ in range(rounds):
            start = time.thread_time_ns()
            futures = client.map(inc, range(MAP_TASKS), pure=False)
            mapped = time.thread_time_ns()
            results = client.gather(futures)
            gathered = time.thread_time_ns()
            del futures
            stages["the caller, in map"] += mapped - start
            stages["the caller, in gather"] += gathered - mapped
            stages["the caller, dropping futures"] += time.thread_time_ns() - gathered
            if sum(results) != sum(range(MAP_TASKS + 1)):
                raise SystemExit("wrong answer")
        took = time.perf_counter() - began
        seconds = {name: nanoseconds / 1e9 for name, nanoseconds in stages.items()}
        seconds |= {name: used - before[name] for name, used in spent(cluster, executors).items()}
    for name, used in [*seconds.items(), ("all of them", sum(seconds.values())), ("by the clock", took)]:
        print(f"{name:30}{used / rounds / MAP_TASKS * 1e6:6.2f} µs")


if __name__ == "__main__":
    main()
