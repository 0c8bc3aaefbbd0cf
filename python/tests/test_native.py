"""Rust functions, called from Python on a real Rust worker."""

import os
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT, kill_group, require

from whimbrel import Client, LocalCluster, native

TEST_WORKER = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug" / "test-worker"


def test_rust_and_python_tasks_take_each_others_results():
    require(TEST_WORKER.exists(), "test-worker: cargo build --package whimbrel-tests --bin test-worker")
    with LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None) as cluster:
        command = [TEST_WORKER, cluster.scheduler_address, "--nthreads", "1"]
        worker = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        try:
            with Client(cluster) as client:
                client.wait_for_workers(2)
                assert client.submit(native("pid")).result() == worker.pid
                parts = client.map(native("inc"), range(3))
                total = client.submit(native("sum"), parts)
                both = client.submit(native("add"), total, client.submit(abs, -10))
                assert client.submit(str, both).result() == "16"
                assert client.submit(native("length"), "x" * 100_000).result() == 100_000
                with pytest.raises(Exception, match="out of seed"):
                    client.submit(native("fail"), "out of seed").result()
        finally:
            kill_group(worker)
