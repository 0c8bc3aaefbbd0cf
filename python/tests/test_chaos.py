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
from collections import Counter
from pathlib import Path

import network
import psutil
import pytest
from conftest import kill_group, wait_until

FAULTS = int(os.environ.get("CHAOS_FAULTS", "18"))
PROTOCOL = os.environ.get("CHAOS_PROTOCOL", "tcp")
SEED = int(os.environ.get("CHAOS_SEED", "1"))
WORKERS = 3
PORT = 8786
WORKER_TIMEOUT_S = 3
# A fault is mended well within the worker timeout, or after it.
DURATIONS_S = [0.1, 0.5, 1.5, WORKER_TIMEOUT_S + 1]
GAPS_S = [0.05, 0.5, 1, 2.5]

pytestmark = pytest.mark.timeout(240 + 5 * FAULTS)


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

    def __init__(self, daemons, hosts, worker_timeout_s):
        self.rng, self.hosts, self.folder = random.Random(SEED), hosts, daemons.folder
        self.client_host, scheduler_host, *worker_hosts = hosts
        self.address = f"{PROTOCOL}://{scheduler_host.ip}:{PORT}"
        self.scheduler = Node(
            daemons,
            scheduler_host,
            *("scheduler", "--host", scheduler_host.ip, "--port", PORT, "--no-dashboard"),
            *("--protocol", PROTOCOL),
            *("--state-dir", "state", "--worker-timeout", worker_timeout_s),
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

    def play(self, kinds, check):
        """Plays each kind of fault in turn, in random orders, and calls ``check`` before each step."""
        faults = (fault for _ in range(FAULTS) for fault in self.rng.sample(kinds, len(kinds)))
        start, at_s, steps = time.monotonic(), 0, []
        for number, fault in zip(range(FAULTS), faults, strict=False):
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

    def run(self, kinds, scattered=0):
        """Runs the client through the faults, and returns how often each task was started."""
        print(f"replay with: CHAOS_SEED={SEED} CHAOS_FAULTS={FAULTS} .venv/bin/pytest {__file__}")
        nodes, log = [self.scheduler, *self.workers], self.folder / "client.log"
        script = Path(__file__).with_name("chaos_client.py")
        command = [sys.executable, script, self.address, *map(str, (SEED, WORKERS, scattered))]

        def check():
            assert client.poll() is None, log.read_text()[-4000:]
            for node in nodes:
                node.check()

        with contextlib.ExitStack() as stack:
            file = stack.enter_context(log.open("w"))
            streams = {"stdin": subprocess.PIPE, "stdout": file, "stderr": file}
            client = subprocess.Popen([*self.client_host.prefix, *command], **streams, start_new_session=True)
            stack.enter_context(client)
            stack.callback(kill_group, client)
            wait_until(lambda: check() or "checked graph" in log.read_text())
            self.play(kinds, check)
            client.stdin.close()
            assert client.wait() == 0, log.read_text()[-4000:]

        assert log.read_text().endswith("settled\n")
        for node in nodes:
            node.check()
            node.process.kill()
        assert [path.name for path in self.folder.glob("*.log") if "panicked" in path.read_text()] == []
        wait_until(lambda: not any(host.pids() for host in self.hosts))
        runs = Counter((self.folder / "runs").read_text().split())
        print(f"{log.read_text().count('checked graph')} graphs, {len(runs)} tasks, {runs.total()} runs")
        return runs


@pytest.fixture
def hosts():
    with network.hosts("client", "scheduler", *(f"worker{i}" for i in range(WORKERS))) as made:
        yield made


def test_every_graph_gets_its_serial_answer_through_kills_freezes_and_partitions(hosts, daemons):
    chaos = Chaos(daemons, hosts, WORKER_TIMEOUT_S)
    kills = [chaos.kill_worker, chaos.terminate_worker, chaos.kill_executor, chaos.kill_scheduler]
    cuts = [chaos.isolate_host, chaos.cut_link, chaos.reset_links]
    chaos.run([*kills, *cuts, chaos.freeze_worker, chaos.freeze_scheduler])


def test_while_no_worker_is_lost_scattered_data_stays_and_no_task_runs_twice(hosts, daemons):
    chaos = Chaos(daemons, hosts, worker_timeout_s=60)
    kinds = [
        chaos.kill_scheduler,
        chaos.freeze_scheduler,
        chaos.freeze_worker,
        chaos.isolate_host,
        chaos.cut_link,
    ]
    runs = chaos.run(kinds, scattered=10)
    assert {task: count for task, count in runs.items() if count > 1} == {}
