"""How fast one large result moves between two hosts, beside Dask, iperf3 and ucx_perftest.

    python benchmarks/transfer.py --dask PYTHON_WITH_DISTRIBUTED

It needs root. The hosts are two network namespaces on one veth pair, with no route out. A worker in one
holds the result, and a task in the other reads its size. No descriptor can pass between them, and the
link's byte count is checked. The first transfer fills fresh memory; those after it find the memory of the
one before.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

IPS = {"a": "10.78.0.1", "b": "10.78.0.2"}
ENVIRONMENT = {"WHIMBREL_SECRET": secrets.token_hex(16), "UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
GIB = 1 << 30


class Hosts:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.names = {host: f"whimbrel-{secrets.token_hex(4)}-{host}" for host in IPS}
        for name in self.names.values():
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        a, b = self.names.values()
        ip("-n", a, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", b)
        for host, name in self.names.items():
            ip("-n", name, "address", "add", f"{IPS[host]}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        # That takes up to a second, and until then UCX passes over the device.
        while any("state UP" not in self.run(host, "ip", "link", "show", "eth0") for host in IPS):
            time.sleep(0.05)

    def command(self, host: str, *args: object) -> list[str]:
        return ["ip", "netns", "exec", self.names[host], *map(str, args)]

    def run(self, host: str, *args: object) -> str:
        return subprocess.check_output(self.command(host, *args), env=os.environ | ENVIRONMENT, text=True)

    @contextlib.contextmanager
    def running(self, host: str, *args: object, port: int | None = None) -> Iterator[None]:
        """Runs a daemon, and first waits until it listens on ``port``."""
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(
            self.command(host, *args),
            env=os.environ | ENVIRONMENT,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
        )
        try:
            while port and not self.run(host, "ss", "-Hltn", f"sport = {port}"):
                assert process.poll() is None, args
                time.sleep(0.05)
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def ip(*args: str) -> None:
    subprocess.run(["ip", *args], check=True)


def iperf3(hosts: Hosts) -> float:
    with hosts.running("b", "iperf3", "--server", port=5201):
        report = json.loads(hosts.run("a", "iperf3", "--client", IPS["b"], "--time", 2, "--json"))
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8


def ucx_perftest(hosts: Hosts, message_bytes: int, total_bytes: int) -> float:
    with hosts.running("b", "ucx_perftest", port=13337):
        options = "-t", "tag_bw", "-s", message_bytes, "-n", total_bytes // message_bytes, "-w", 1, "-f"
        last = hosts.run("a", "ucx_perftest", IPS["b"], *options).splitlines()[-1]
    return float(last.split()[5]) * 2**20


def cluster(hosts: Hosts, engine: str, python: str, scheme: str, size_bytes: int, repeat: int) -> list[float]:
    """The rate of each transfer."""
    command = Path(python).with_name("whimbrel" if engine == "whimbrel" else "dask")
    address = f"{scheme}://{IPS['a']}:8786"
    with contextlib.ExitStack() as stack:
        pem, flags = "", []
        if scheme == "tls":
            import whimbrel

            # One file is the authority, the certificate and the key, for both engines.
            made = whimbrel.Security.temporary()
            pem = f"{stack.enter_context(tempfile.TemporaryDirectory())}/member.pem"
            Path(pem).write_text(f"{made.tls_worker_cert}{made.tls_worker_key}")
            flags = ["--tls-ca-file", pem, "--tls-cert", pem]
        scheduler = "scheduler", "--protocol", scheme, "--host", IPS["a"], "--port", 8786, "--no-dashboard"
        stack.enter_context(hosts.running("a", command, *scheduler, *flags, port=8786))
        for host in IPS:
            worker = "worker", address, "--name", host, "--nthreads", 1, "--memory-limit", 8 * GIB
            stack.enter_context(hosts.running(host, command, *worker, "--no-dashboard", *flags))
        driver = json.dumps([engine, address, pem, size_bytes, repeat])
        # UCX's warnings go to standard output too.
        rates: list[float] = json.loads(hosts.run("a", python, __file__, "--drive", driver).splitlines()[-1])
    return rates


def drive(engine: str, address: str, pem: str, size_bytes: int, repeat: int) -> list[float]:
    import numpy as np

    def sent_bytes() -> int:
        return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())

    def make(seed: int) -> Any:
        return np.arange(seed, seed + size_bytes // 8)

    api, rates = importlib.import_module(engine), []
    held: list[object] = []
    security = api.Security(tls_ca_file=pem, tls_client_cert=pem) if pem else None
    with api.Client(address, security=security) as client:
        client.wait_for_workers(2, timeout=60)
        client.submit(np.size, client.submit(np.ones, 1, workers=["a"]), workers=["b"]).result()
        for seed in range(1 + repeat):
            new = client.submit(make, seed, workers=["a"])
            api.wait(new)
            held[:] = [new]
            time.sleep(0.5)  # Both engines free the last result in the background.
            before, start = sent_bytes(), time.perf_counter()
            assert client.submit(lambda array: array.nbytes, new, workers=["b"]).result() == size_bytes
            rates.append(size_bytes / (time.perf_counter() - start))
            assert size_bytes <= sent_bytes() - before < 1.1 * size_bytes, "the link carried something else"
            count = size_bytes // 8
            assert (
                client.submit(np.sum, new, workers=["b"]).result() == seed * count + count * (count - 1) // 2
            )
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dask", metavar="PYTHON", help="an interpreter that has distributed and NumPy")
    parser.add_argument("--schemes", nargs="+", default=["tcp", "tls", "ucx"])
    parser.add_argument("--mebibytes", type=int, default=1024)
    parser.add_argument("--repeat", type=int, default=3, help="how many transfers follow the first")
    parser.add_argument("--drive", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drive:
        return print(json.dumps(drive(*json.loads(options.drive))))

    size_bytes = options.mebibytes << 20
    with contextlib.ExitStack() as stack:
        hosts = Hosts(stack)
        for scheme in options.schemes:
            first, *later = cluster(hosts, "whimbrel", sys.executable, scheme, size_bytes, options.repeat)
            ours, each = statistics.median(later), " ".join(f"{rate / 1e9:.2f}" for rate in later)
            print(f"{scheme}: {ours / 1e9:.2f} GB/s (each: {each}; the first: {first / 1e9:.2f})", flush=True)
            peers = {}
            if scheme == "tcp":
                peers["iperf3"] = iperf3(hosts)
            if scheme == "ucx":
                for message_bytes in (8 << 20, size_bytes):
                    name = f"ucx_perftest, messages of {message_bytes >> 20} MiB"
                    peers[name] = ucx_perftest(hosts, message_bytes, 4 * size_bytes)
            elif options.dask:
                first, *later = cluster(
                    hosts, "distributed", options.dask, scheme, size_bytes, options.repeat
                )
                peers["Dask"], peers["Dask's first"] = statistics.median(later), first
            for name, rate in peers.items():
                print(
                    f"    {name}: {rate / 1e9:.2f} GB/s, and ours is {ours / rate:.2f} times that", flush=True
                )


if __name__ == "__main__":
    main()
