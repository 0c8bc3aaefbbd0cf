"""Kills, freezes and partitions a real cluster while its client checks graphs against serial answers.

CHAOS_FAULTS sets how many faults there are, and CHAOS_SEED which. A seed repeats the faults and the
graphs, though not the timing between them.
"""

import contextlib
import heapq
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import network
import psutil
import pytest
from conftest import kill_group, wait_until

FAULTS = int(os.environ.get("CHAOS_FAULTS", "18"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
WORKERS = 3
PORT = 8786
WORKER_TIMEOUT_S = 3
# A fault is mended well within the worker timeout, or after it.
DURATIONS_S = [0.1, 0.5, 1.5, WORKER_TIMEOUT_S + 1]
GAPS_S = [0.05, 0.5, 1, 2.5]


class Node:
    """A daemon on its host. Faults may overlap, and only the last to be mended brings it back."""

    def __init__(self, daemons, host, *args):
        self.host = host
        self.start = lambda: daemons.start(*args, prefix=host.prefix)
        self.process = self.start()
        self.kills = self.freezes = 0

    def kill(self, number=signal.SIGKILL):
        process = self.process
        process.send_signal(number)
        self.kills += 1

        def mend():
            process.kill()
            process.wait()
            self.kills -= 1
            if not self.kills:
                self.process = self.start()

        return mend

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        self.freezes += 1

        def mend():
            self.freezes -= 1
            if not self.freezes:
                self.process.send_signal(signal.SIGCONT)

        return mend

    def kill_executor(self):
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.process.pid).children():
                    child.kill()
        return lambda: None

    def check(self):
        assert self.kills or self.process.poll() is None, f"{self.host.name} ended by itself"


class Chaos:
    """Each fault returns the function that mends it."""

    def __init__(self, daemons, hosts, rng):
        self.rng, self.hosts = rng, hosts
        self.client_host, scheduler_host, *worker_hosts = hosts
        self.address = f"tcp://{scheduler_host.ip}:{PORT}"
        self.scheduler = Node(
            daemons,
            scheduler_host,
            *("scheduler", "--host", scheduler_host.ip, "--port", PORT, "--no-dashboard"),
            *("--state-dir", "state", "--worker-timeout", f"{WORKER_TIMEOUT_S}s"),
            *("--allowed-failures", FAULTS + 1),
        )
        self.workers = [
            Node(daemons, host, "worker", self.address, "--nthreads", 2, "--local-directory", host.name)
            for host in worker_hosts
        ]

    def kill_worker(self):
        return self.rng.choice(self.workers).kill()

    def terminate_worker(self):
        return self.rng.choice(self.workers).kill(signal.SIGTERM)

    def kill_executor(self):
        return self.rng.choice(self.workers).kill_executor()

    def kill_scheduler(self):
        return self.scheduler.kill()

    def freeze_worker(self):
        return self.rng.choice(self.workers).freeze()

    def freeze_scheduler(self):
        return self.scheduler.freeze()

    def isolate_host(self):
        host = self.rng.choice(self.hosts)
        return host.cut([peer for peer in self.hosts if peer is not host])

    def cut_link(self):
        host, peer = self.rng.sample(self.hosts, 2)
        return host.cut([peer], one_way=self.rng.random() < 0.5)

    def reset_links(self):
        host, *peers = self.rng.sample(self.hosts, 3)
        return host.cut(peers, reset=True)

    def faults(self):
        """Every kind of fault in a random order, again and again."""
        kinds = [
            *(self.kill_worker, self.terminate_worker, self.kill_executor, self.kill_scheduler),
            *(self.freeze_worker, self.freeze_scheduler, self.isolate_host, self.cut_link, self.reset_links),
        ]
        while True:
            yield from self.rng.sample(kinds, len(kinds))

    def run(self, check):
        """Plays the faults and their mending, and calls ``check`` before each step."""
        start, at_s, steps = time.monotonic(), 0, []
        for number, fault in zip(range(FAULTS), self.faults(), strict=False):
            at_s += self.rng.choice(GAPS_S)
            steps.append((at_s, number, fault, self.rng.choice(DURATIONS_S)))
        while steps:
            at_s, number, action, duration_s = heapq.heappop(steps)
            time.sleep(max(0, start + at_s - time.monotonic()))
            check()
            mend = action()
            if mend:
                print(f"{time.strftime('%X')} fault {number}: {action.__name__} for {duration_s} s")
                heapq.heappush(steps, (at_s + duration_s, number, mend, None))


@pytest.fixture
def hosts():
    with network.hosts("client", "scheduler", *(f"worker{i}" for i in range(WORKERS))) as made:
        yield made


@pytest.mark.timeout(240 + 5 * FAULTS)
def test_every_graph_gets_its_serial_answer_through_kills_freezes_and_partitions(hosts, daemons, tmp_path):
    print(f"replay with: CHAOS_SEED={SEED} CHAOS_FAULTS={FAULTS} .venv/bin/pytest {__file__}")
    chaos = Chaos(daemons, hosts, random.Random(SEED))
    nodes = [chaos.scheduler, *chaos.workers]
    log = tmp_path / "client.log"
    script = Path(__file__).with_name("chaos_client.py")
    command = [*chaos.client_host.prefix, sys.executable, script, chaos.address, str(SEED), str(WORKERS)]

    def check():
        assert client.poll() is None, log.read_text()[-4000:]
        for node in nodes:
            node.check()

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(log.open("w"))
        client = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=file, stderr=file, start_new_session=True
        )
        stack.enter_context(client)
        stack.callback(kill_group, client)
        wait_until(lambda: check() or "checked graph" in log.read_text())
        chaos.run(check)
        client.stdin.close()
        assert client.wait() == 0, log.read_text()[-4000:]

    print(log.read_text().count("checked graph"), "graphs checked")
    assert log.read_text().endswith("settled\n")
    for node in nodes:
        node.check()
        node.process.kill()
    assert [path.name for path in tmp_path.glob("*.log") if "panicked" in path.read_text()] == []
    wait_until(lambda: not any(host.pids() for host in hosts))
