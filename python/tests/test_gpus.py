"""Which task gets which GPU. Only the last test needs a real one: the others declare theirs."""

import ctypes
import os
import threading
from pathlib import Path

import pytest
from conftest import Daemons, is_alive, require, wait_until
from test_gangs import hold, pids

import whimbrel

ONE, TWO = {"GPU": 1}, {"GPU": 2}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One worker that finds two devices."""
    daemons = Daemons(tmp_path_factory.mktemp("gpus"))
    address = daemons.scheduler().address
    daemons.worker(address, nthreads=3, env={"CUDA_VISIBLE_DEVICES": "5,3"})
    yield address
    daemons.close()


def given(*_):
    """The devices that this process was started with, and its id."""
    entries = Path("/proc/self/environ").read_text().split("\0")
    return dict(entry.partition("=")[::2] for entry in entries)["CUDA_VISIBLE_DEVICES"], os.getpid()


class Stuck:
    """Stays in the executor that made it, as a value on a GPU does. It moves only once it is let."""

    def __init__(self, permit):
        self.permit, self.maker = permit, os.getpid()

    def __getstate__(self):
        if not self.permit.exists():
            raise TypeError("it cannot move")
        return vars(self)


def test_each_rank_gets_its_own_of_the_workers_devices(client):
    assert sorted(devices for devices, _ in client.gang(given, size=2, resources=ONE).result()) == ["3", "5"]
    assert client.gang(given, size=1, resources=TWO).result()[0][0] == "5,3"
    assert client.gang(given, size=1).result()[0][0] == ""
    assert "(GPU=1 for each rank), and has only 2 available" in client.why(
        client.gang(given, size=3, resources=ONE)
    )


def test_tasks_that_run_together_have_different_devices_and_later_ones_keep_their_executors(client, tmp_path):
    def work(_):
        hold(tmp_path)
        return given()

    pair = client.map(work, range(2), resources=ONE)
    wait_until(lambda: len(pids(tmp_path)) == 2)
    (tmp_path / "go").touch()
    executors = set(client.gather(pair))
    assert {devices for devices, _ in executors} == {"3", "5"}
    assert set(client.gather(client.map(given, range(20), resources=ONE))) <= executors
    assert client.submit(os.getpid, pure=False).result() not in pids(tmp_path)


def test_fractions_of_a_device_share_its_executor(client, tmp_path):
    def work(name):
        hold(tmp_path, name)
        return given()

    halves = client.map(work, "ab", resources={"GPU": 0.5})
    wait_until(lambda: len(pids(tmp_path)) == 2)
    (tmp_path / "go").touch()
    assert len(set(client.gather(halves))) == 1


def test_a_resident_draws_its_consumers_and_is_saved_before_its_device_changes_hands(client, tmp_path):
    value = client.submit(Stuck, tmp_path / "permit", resources=ONE)
    is_home = [
        client.submit(lambda v: v.maker == os.getpid(), value, resources=r, pure=False) for r in (ONE, None)
    ]
    assert client.gather(is_home) == [True, True]
    maker = client.submit(getattr, value, "maker").result()

    (tmp_path / "permit").touch()
    assert client.submit(lambda: (is_alive(maker), given()[0]), resources=TWO).result() == (False, "5,3")
    assert value.result().maker == maker


def test_a_consumer_that_can_never_have_its_input_fails_with_the_reason(client):
    lock = client.submit(threading.Lock, resources=ONE, pure=False)
    with pytest.raises(TypeError, match="pickle"):
        client.submit(given, lock, resources=TWO).result()


def test_workers_of_one_command_share_out_its_devices_and_take_no_others(daemons):
    address, env = daemons.scheduler().address, {"CUDA_VISIBLE_DEVICES": "7, 2"}
    greedy = daemons.worker(address, "--resources", "GPU=3", env=env)
    assert greedy.wait() == 1
    assert "cannot offer GPU=3: CUDA_VISIBLE_DEVICES=7, 2 names 2" in greedy.log.read_text()
    daemons.worker(address, "--nworkers", 2, env=env)
    with whimbrel.Client(address) as client:
        assert sorted(devices for devices, _ in client.gang(given, size=2, resources=ONE).result()) == [
            "2",
            "7",
        ]


def test_a_local_cluster_shares_out_the_devices_that_it_finds(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with whimbrel.Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        assert [worker["resources"] for worker in client.scheduler_info()["workers"].values()] == [ONE, ONE]


@pytest.mark.gpu
def test_a_real_gpu_is_found_and_the_driver_shows_a_rank_only_its_own():
    def count(comm):
        cuda, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        return cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(found)), found.value

    require(any(Path("/dev").glob("nvidia[0-9]*")), "a GPU")
    no_device = 100
    with whimbrel.Client(n_workers=1, dashboard_address=None) as client:
        assert client.gang(count, size=1, resources=ONE).result() == [(0, 1)]
        assert client.gang(count, size=1).result() == [(no_device, 0)]
