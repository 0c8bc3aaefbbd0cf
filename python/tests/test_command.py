"""The ``whimbrel`` command of the Python package. cli/tests holds what it prints."""

import os
import signal
import subprocess
import sys

import pytest
from conftest import WHIMBREL, wait_until

import whimbrel
from whimbrel import Client


def test_it_prints_its_version_and_passes_on_a_failing_status():
    version = subprocess.run([WHIMBREL, "--version"], capture_output=True, text=True)
    assert (version.returncode, version.stdout) == (0, f"whimbrel {whimbrel.__version__}\n")
    assert subprocess.run([WHIMBREL, "schedular"], capture_output=True).returncode == 2
    assert subprocess.run([WHIMBREL, "worker", "tcp://no-port"], capture_output=True).returncode != 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_its_workers_use_its_interpreter_and_both_daemons_end_cleanly(daemons, number):
    scheduler = daemons.scheduler()
    worker = daemons.worker(scheduler.address, "--nworkers", 2)
    with Client(scheduler.address) as client:
        client.wait_for_workers(2)
        assert set(client.run(lambda: sys.prefix).values()) == {sys.prefix}
    for daemon in (worker, scheduler):
        os.killpg(daemon.pid, number)
        assert daemon.wait() == 0
        assert "Traceback" not in daemon.log.read_text()


def test_a_graph_gets_its_answer_though_a_worker_is_killed_halfway(daemons, tmp_path):
    gate = tmp_path / "gate"

    def add_at_gate(a, b):
        import time

        (tmp_path / f"reached-{os.getpid()}").touch()
        while not gate.exists():
            time.sleep(0.01)
        return a + b

    scheduler = daemons.scheduler()
    victim, _ = (daemons.worker(scheduler.address) for _ in range(2))
    with Client(scheduler.address) as client:
        client.wait_for_workers(2)
        level = client.map(lambda n: [n] * 3000, range(64))
        while len(level) > 1:
            level = client.map(add_at_gate, level[::2], level[1::2])
        wait_until(lambda: len(list(tmp_path.glob("reached-*"))) == 2)
        victim.kill()
        victim.wait()
        gate.touch()
        assert level[0].result() == [n for n in range(64) for _ in range(3000)]
