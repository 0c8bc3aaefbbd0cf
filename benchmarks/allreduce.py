"""Times an allreduce of float64 between two ranks, beside mpi4py's on MPICH.

Usage: allreduce.py [--rounds N] [--large-bytes N]. It needs root and iproute2: both run on one host, and then
over TCP between two network namespaces.
"""

import argparse
import contextlib
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

BIN = Path(sys.executable).parent
IPS = ("10.78.0.1", "10.78.0.2")
BATCHES = 9
# MPICH has two network modules. Each is timed, and the quicker one counts.
MPICH = {
    "ucx": {"MPIR_CVAR_CH4_NETMOD": "ucx"},
    "ofi": {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"},
}
OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "eth0",
    "FI_TCP_IFACE": "eth0",
}


def sent_bytes() -> int:
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if "eth0:" in line)


def measure(rank: int, prepare: Callable[[Any], Callable[[], Any]], sizes: list[int]) -> dict[str, Any]:
    """The median seconds for a call at each size, and what this host sent meanwhile."""
    seconds, before = [], sent_bytes()
    for size_bytes in sizes:
        numbers = np.arange(size_bytes // 8, dtype=np.float64)
        allreduce = prepare(numbers + rank)
        calls = max(2, min(3000, (16 << 20) // size_bytes))
        batches = []
        for _ in range(1 + BATCHES):
            start = time.perf_counter()
            for _ in range(calls):
                allreduce()
            batches.append((time.perf_counter() - start) / calls)
        if not np.array_equal(allreduce(), 2 * numbers + 1):
            raise AssertionError("the sum is wrong")
        seconds.append(statistics.median(batches[1:]))
    return {"seconds": seconds, "sent_bytes": sent_bytes() - before}


def mpich_rank(sizes: list[int]) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def prepare(numbers: Any) -> Callable[[], Any]:
        out = np.empty_like(numbers)

        def allreduce() -> Any:
            world.Allreduce(numbers, out)
            return out

        return allreduce

    measured = measure(world.rank, prepare, sizes)
    if world.rank == 0:
        print(json.dumps(measured))


def whimbrel_client(scheduler_file: str, sizes: list[int]) -> None:
    from whimbrel import Client

    def rank(comm: Any) -> dict[str, Any]:
        return measure(comm.rank, lambda numbers: lambda: comm.allreduce(numbers), sizes)

    with Client(scheduler_file=scheduler_file) as client:
        print(json.dumps(client.gang(rank, size=2).result()[0]))


@contextlib.contextmanager
def two_hosts() -> Iterator[list[list[str]]]:
    """Yields the prefix that runs a command on each. One cable joins them, and none leads out."""

    def ip(command: str) -> None:
        subprocess.run(["ip", *command.split()], check=True)

    names = [f"whimbrel-{secrets.token_hex(4)}" for _ in IPS]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add eth0 type veth peer eth0 netns {names[1]}")
        for name, address in zip(names, IPS, strict=True):
            ip(f"-n {name} address add {address}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]


def run(command: list[Any], variables: dict[str, str]) -> Any:
    env = {**os.environ, **variables}
    ended = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, timeout=120)
    return json.loads(ended.stdout.splitlines()[-1])


def time_whimbrel(hosts: list[list[str]], places: list[int], again: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        file = f"{folder}/scheduler.json"
        worker = ["worker", "--nthreads", "1"]
        for place, arguments in [
            (0, ["scheduler", "--no-dashboard"]),
            *((place, worker) for place in places),
        ]:
            flags = ["--host", IPS[place], "--scheduler-file", file]
            command = [*hosts[place], str(BIN / "whimbrel"), *arguments, *flags]
            stack.callback(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).kill)
        return run([*hosts[0], *again, "--client", file], {})


def time_mpich(hosts: list[list[str]], places: list[int], again: list[str], module: str) -> Any:
    first, second = (["-n", "1", *hosts[place], *again, "--mpich"] for place in places)
    variables = MPICH[module] | (OVER_TCP if places[1] else {})
    return run([*hosts[0], BIN / "mpiexec", "-hosts", "localhost", *first, ":", *second], variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--large-bytes", type=int, default=64 << 20)
    parser.add_argument("--mpich", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--client", help=argparse.SUPPRESS)
    options = parser.parse_args()
    sizes = [8, 64 << 10, options.large_bytes]
    if options.mpich:
        return mpich_rank(sizes)
    if options.client:
        return whimbrel_client(options.client, sizes)

    again = [sys.executable, __file__, "--large-bytes", str(options.large_bytes)]
    print("| Ranks | Bytes | Whimbrel, µs | MPICH on UCX | MPICH on OFI | Whimbrel over the quicker |")
    print("|---|---|---|---|---|---|")
    with two_hosts() as hosts:
        for layout, places in {"One host": [0, 0], "TCP": [0, 1]}.items():
            rounds = [
                [
                    time_whimbrel(hosts, places, again),
                    *(time_mpich(hosts, places, again, name) for name in MPICH),
                ]
                for _ in range(options.rounds)
            ]
            if any((one["sent_bytes"] > sum(sizes)) != (layout == "TCP") for row in rounds for one in row):
                raise AssertionError(f"the data did not go the way that it should: {rounds}")
            medians = np.median([[one["seconds"] for one in row] for row in rounds], axis=0)
            for size_bytes, (ours, *theirs) in zip(sizes, medians.T * 1e6, strict=True):
                cells = " | ".join(f"{time_us:,.1f}" for time_us in (ours, *theirs))
                print(f"| {layout} | {size_bytes:,} | {cells} | {ours / min(theirs):.2f} |", flush=True)


if __name__ == "__main__":
    main()
