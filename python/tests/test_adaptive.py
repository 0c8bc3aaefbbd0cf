"""Clusters whose size follows their work, and workers with a deadline."""

import asyncio
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import wait_until

from whimbrel import Adaptive, Client, LocalCluster, command

QUICK = {"interval": "20ms", "wait_count": 5, "target_duration": "100ms"}


def wait_for_file(path):
    Path(f"{path}.{os.getpid()}").touch()
    while not os.path.exists(path):
        time.sleep(0.01)
    return os.getpid()


@pytest.fixture
def empty():
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        yield cluster, client


def test_a_cluster_grows_to_its_maximum_and_shrinks_with_no_result_lost(empty, tmp_path):
    cluster, client = empty
    cluster.adapt(maximum=3, **QUICK)
    futures = [client.submit(wait_for_file, tmp_path / "go", pure=False) for _ in range(6)]
    wait_until(lambda: len(list(tmp_path.glob("go.*"))) == 3)
    scattered = client.scatter([bytes([n]) * 100_000 for n in range(3)])
    assert len(cluster.workers) == 3
    (tmp_path / "go").touch()
    pids = client.gather(futures)

    wait_until(lambda: len(cluster.workers) == 1)
    assert client.gather(scattered) == [bytes([n]) * 100_000 for n in range(3)]
    assert client.submit(list, futures).result() == pids
    del futures, scattered
    wait_until(lambda: not cluster.workers)


def test_a_worker_that_is_busy_is_not_given_back(empty, tmp_path):
    cluster, client = empty
    cluster.scale(2)
    busy = client.submit(wait_for_file, tmp_path / "go")
    [started] = wait_until(lambda: list(tmp_path.glob("go.*")))
    cluster.adapt(**QUICK)
    wait_until(lambda: len(cluster.workers) == 1)
    (tmp_path / "go").touch()
    assert f"go.{busy.result()}" == started.name


def test_the_minimum_is_kept_until_scale_is_called(empty):
    cluster, client = empty
    adaptive = Adaptive(cluster, minimum=1, **QUICK)
    client.wait_for_workers(1)
    client.run(os.getpid)
    [first] = cluster.workers
    cluster.scale_down([first])
    wait_until(lambda: set(cluster.workers) - {first})
    cluster.scale(0)
    assert (adaptive.minimum, cluster._adaptive, cluster.workers) == (1, None, {})


def test_an_asynchronous_cluster_adapts():
    async def main():
        async with LocalCluster(
            n_workers=0, processes=False, dashboard_address=None, asynchronous=True
        ) as cluster:
            cluster.adapt(maximum_cores=64, **QUICK)
            async with Client(cluster, asynchronous=True) as client:
                return await client.submit(abs, -4)

    assert asyncio.run(main()) == 4


def test_bounds_that_cannot_hold_are_refused(empty):
    class Mine(Adaptive):
        def target(self):
            return 7

    cluster, _ = empty
    with pytest.raises(ValueError, match="minimum=3 is above maximum=2"):
        cluster.adapt(minimum=3, maximum=2)
    with pytest.raises(NotImplementedError, match=r"Adaptive\.target"):
        cluster.adapt(Adaptive=Mine)
    with pytest.raises(NotImplementedError, match="'speed'"):
        cluster.adapt(speed=2)


def test_a_task_goes_only_to_a_worker_with_the_time_for_it(daemons):
    address = daemons.scheduler().address
    daemons.worker(address, "--name", "brief", "--lifetime", "10m")
    with Client(address) as client:
        client.wait_for_workers(1)
        long = client.options(time_request="1h").submit(os.getppid, pure=False)
        assert client.options(time_request="1m").submit(abs, -1).result() == 1
        assert "asks for 3600 s, and the most that any worker has left is" in client.why(long)
        lasting = daemons.worker(address, "--lifetime", "2h", "--lifetime-stagger", "5m")
        assert long.result() == lasting.pid


def test_a_worker_hands_over_and_ends_when_its_lifetime_is_up(daemons):
    address = daemons.scheduler().address
    daemons.worker(address, "--name", "heir")
    with Client(address) as client:
        client.wait_for_workers(1)
        # Only the worker's own start has to fit in this time: the value is placed as it joins.
        brief = daemons.worker(address, "--name", "brief", "--lifetime", "3")
        value = client.scatter(b"x" * 100_000, workers=["brief"])
        assert brief.wait(60) == 0
        assert client.submit(len, value).result() == 100_000


def test_a_worker_takes_its_size_and_deadline_from_slurm(daemons):
    address = daemons.scheduler().address
    job = {"JOB_ID": 7, "CPUS_PER_TASK": 1, "MEM_PER_CPU": 700, "JOB_END_TIME": int(time.time()) + 7200}
    daemons.start("worker", address, env={f"SLURM_{name}": str(value) for name, value in job.items()})
    with Client(address) as client:
        client.wait_for_workers(1)
        [worker] = client.scheduler_info()["workers"].values()
        assert (worker["nthreads"], worker["memory_limit"]) == (1, 700 * 2**20)
        # Similar requests share a queue, or thousands of them would make dispatch slow.
        for seconds in (7000, 7200):
            too_long = client.options(time_request=seconds).submit(abs, -seconds)
            assert "asks for 7200 s" in client.why(too_long)


WAIT_FOR_FILE = ["sh", "-c", 'touch "$0.$$"; until [ -e "$0" ]; do sleep 0.01; done']


@pytest.mark.parametrize(
    "task", [wait_for_file, command([*WAIT_FOR_FILE, "{}"])], ids=["function", "command"]
)
def test_a_signal_to_all_of_a_workers_processes_charges_no_task(daemons, tmp_path, task):
    address = daemons.scheduler("--allowed-failures", 0).address
    first = daemons.worker(address)
    with Client(address) as client:
        future = client.submit(task, tmp_path / "go")
        [started] = wait_until(lambda: list(tmp_path.glob("go.*")))
        for pid in (int(started.suffix[1:]), first.pid):
            os.kill(pid, signal.SIGTERM)
        assert first.wait(60) == 0
        (tmp_path / "go").touch()
        daemons.worker(address)
        future.result()
        assert len(list(tmp_path.glob("go.*"))) == 2


def test_a_task_whose_own_child_is_signalled_with_its_worker_is_not_charged(daemons, tmp_path):
    address = daemons.scheduler().address
    first, heir = (daemons.worker(address, "--name", name) for name in ("first", "heir"))
    with Client(address) as client:
        client.wait_for_workers(2)
        value = client.scatter(b"x" * 100_000, workers=["first"])
        line = [*WAIT_FOR_FILE, tmp_path / "go"]
        future = client.submit(subprocess.check_call, line, workers=["first"], allow_other_workers=True)
        [started] = wait_until(lambda: list(tmp_path.glob("go.*")))
        # The worker stays for as long as nobody takes its result.
        heir.send_signal(signal.SIGSTOP)
        first.terminate()
        wait_until(lambda: "closing_gracefully" in str(client.scheduler_info()["workers"]))
        os.kill(int(started.suffix[1:]), signal.SIGTERM)
        wait_until(lambda: not any(client.processing(["first"]).values()))
        heir.send_signal(signal.SIGCONT)
        (tmp_path / "go").touch()
        assert (future.result(), len(value.result())) == (0, 100_000)


def wait_as_a_rank(comm, path):
    wait_for_file(path)
    comm.barrier()
    return os.getppid()


def test_a_gang_goes_to_workers_with_the_time_and_starts_again_uncharged_when_one_leaves(daemons, tmp_path):
    address = daemons.scheduler("--allowed-failures", 0).address
    brief, first = (daemons.worker(address, "--lifetime", time) for time in ("10m", "2h"))
    with Client(address) as client:
        client.wait_for_workers(2)
        gang = client.options(time_request="1h").gang(wait_as_a_rank, tmp_path / "go", size=2)
        assert "workers that have too little time left" in client.why(gang)
        second = daemons.worker(address)
        wait_until(lambda: len(list(tmp_path.glob("go.*"))) == 2)
        first.terminate()
        assert first.wait(60) == 0
        (tmp_path / "go").touch()
        third = daemons.worker(address)
        assert set(gang.result()) == {second.pid, third.pid}
        assert brief.poll() is None
