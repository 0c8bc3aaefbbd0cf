"""What many tasks cost a cluster of separate daemons: memory, restart time, and growth over time.

python benchmarks/endurance.py [waiting] [restart] [waves]
"""

import argparse
import importlib
import importlib.util
import os
import time

from daemons import daemons, descriptors, peak_resident_bytes, resident_bytes
from layouts import by_map, check, inc

import whimbrel

MILLION = 1_000_000


def waiting() -> None:
    """The scheduler's memory for each task that waits for an input, arguments and key included."""
    peers = [("dask", "distributed", 50_000)] if importlib.util.find_spec("distributed") else []
    for program, module, n in [("whimbrel", "whimbrel", MILLION), *peers]:
        api = importlib.import_module(module)
        with daemons(program, workers=0) as cluster, api.Client(scheduler_file=str(cluster.file)) as client:
            gate = client.submit(abs, 0)
            client.who_has([gate])
            before = resident_bytes(cluster.scheduler.pid)
            futures = client.map(max, range(n), [gate] * n)
            while (
                program == "dask"
                and client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)) <= n
            ):
                time.sleep(0.5)
            client.who_has(futures[-1:])
            each = (resident_bytes(cluster.scheduler.pid) - before) / n
            print(f"waiting: {program} takes {each:,.0f} bytes a task, at {n:,} tasks")


def restart() -> None:
    """From starting a scheduler on a million live tasks to its first new result."""
    with daemons(journal=True) as cluster, whimbrel.Client(scheduler_file=str(cluster.file)) as client:
        client.wait_for_workers(2)
        done = client.map(inc, range(MILLION // 2))
        whimbrel.wait(done)
        queued = client.map(inc, range(MILLION // 2, MILLION), resources={"later": 1})
        client.who_has(queued[-1:])
        time.sleep(1)
        port = int(client.scheduler_info()["address"].rsplit(":", 1)[1])
        cluster.scheduler.kill()
        cluster.scheduler.wait()
        began = time.perf_counter()
        cluster.scheduler = cluster.start_scheduler(port)
        check(client.submit(inc, done[-1]).result(), MILLION // 2 + 1)
        print(
            f"restart: working again after {time.perf_counter() - began:.2f} s, half finished and half queued"
        )
        cluster.add_worker("--resources", "later=1000")
        check(sum(client.gather(done + queued)), MILLION * (MILLION + 1) // 2)


def waves() -> None:
    """Each process's peak memory and its descriptors, after the first wave of ten and after the last."""
    with daemons(journal=True) as cluster, whimbrel.Client(scheduler_file=str(cluster.file)) as client:
        client.wait_for_workers(2)
        pids = {"client": os.getpid(), "scheduler": cluster.scheduler.pid}
        pids |= {f"worker {n}": worker.pid for n, worker in enumerate(cluster.workers)}
        pids |= {f"executor {n}": pid for n, pid in enumerate(client.run(os.getpid).values())}
        samples = []
        for wave in range(10):
            for part in range(10):
                by_map(client, wave * MILLION + part * MILLION // 10, MILLION // 10)
            samples.append({name: (peak_resident_bytes(pid), descriptors(pid)) for name, pid in pids.items()})
        for name in pids:
            print(f"waves: {name:11}", *(f"{sample[name][0] / 2**20:4.0f}" for sample in samples), "MiB")
        for name in pids:
            (first_bytes, first_open), (last_bytes, last_open) = samples[0][name], samples[-1][name]
            growth = last_bytes / first_bytes - 1
            memory = f"{first_bytes / 2**20:.0f} to {last_bytes / 2**20:.0f} MiB ({growth:+.1%})"
            print(f"waves: {name:11} {memory}, {first_open} to {last_open} descriptors")


def main() -> None:
    parts = {part.__name__: part for part in (waiting, restart, waves)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=[[], *parts])
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
