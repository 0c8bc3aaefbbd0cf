"""A client's life, and what it asks of the scheduler and the workers."""

import os
import signal
import socket
import sys
import time
from datetime import timedelta

import pytest
from conftest import is_alive, wait_until

import whimbrel
from whimbrel import Client


def inc(x):
    return x + 1


@pytest.fixture
def own():
    """A client with a cluster of its own, which a test may change."""
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        yield client


def test_a_client_with_no_address_owns_its_cluster(own):
    pids = own.run(os.getpid).values()
    assert len(pids) == 2 and os.getpid() not in pids
    own.close()
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_closed_client_ends_its_futures_and_refuses_work(cluster):
    client = Client(cluster.scheduler_address)
    pending = client.submit(inc, 1, resources={"absent": 1}, pure=False)
    client.close()
    client.close()
    assert (client.status, repr(client)) == ("closed", "<Client: No scheduler connected>")
    with pytest.raises(whimbrel.CancelledError):
        pending.result()
    for call in (lambda: client.submit(inc, 1), lambda: client.map(inc, [1]), client.nthreads):
        with pytest.raises(whimbrel.ClosedClientError):
            call()


def test_the_newest_open_client_is_the_default(cluster):
    with pytest.raises(ValueError, match="No clients found"):
        whimbrel.default_client()
    with Client(cluster) as first:
        with Client(cluster) as second, Client(cluster, set_as_default=False) as aside:
            assert whimbrel.get_client() is whimbrel.default_client() is second
            with aside.as_current():
                assert whimbrel.get_client() is Client.current(allow_global=False) is aside
        assert whimbrel.get_client(cluster.scheduler_address) is Client.current() is first


def test_a_client_can_be_subclassed(cluster):
    class Counting(Client):
        def submit(self, *args, **kwargs):
            future = super().submit(*args, **kwargs)
            future.label = "counted"
            return future

    with Counting(cluster, name="mine") as client:
        future = client.submit(inc, 1)
        assert (future.result(), future.label, future.client) == (2, "counted", client)
        assert client.id.startswith("Counting-mine-")


def test_a_scheduler_file_leads_to_the_scheduler_and_shutdown_ends_all(daemons):
    scheduler = daemons.scheduler()
    worker = daemons.worker(scheduler.address)
    with Client(scheduler_file=scheduler.scheduler_file) as client:
        assert client.submit(inc, 1).result() == 2
        assert client.scheduler.address == scheduler.address
        client.shutdown()
        assert client.status == "closed"
    assert (scheduler.wait(), worker.wait()) == (0, 0)


def test_a_wrong_address_or_file_gives_a_hint(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(OSError, match=f"(?s){address}.*hint"):
            Client(address, timeout=0.1)
    with pytest.raises(ValueError, match="carrier-pigeon"):
        Client("carrier-pigeon://127.0.0.1:1")
    with pytest.raises(OSError, match=r"(?s)absent\.json.*hint"):
        Client(scheduler_file=tmp_path / "absent.json", timeout="50ms")


def test_a_wrong_secret_fails_at_once_and_says_so(daemons, monkeypatch):
    scheduler = daemons.scheduler()
    monkeypatch.setenv("WHIMBREL_SECRET", "another secret")
    with pytest.raises(OSError, match="secret"):
        Client(scheduler.address, timeout="1 hour")


@pytest.mark.parametrize("name", ["serializers", "heartbeat_interval", "loop"])
def test_what_is_not_supported_raises_by_name(cluster, name):
    with pytest.raises(NotImplementedError, match=name):
        Client(cluster, **{name: "given"})


def test_cluster_keywords_are_refused_beside_an_address(cluster):
    with pytest.raises(ValueError, match="n_workers"):
        Client(cluster, n_workers=3)


def test_the_client_describes_its_cluster(client, cluster):
    info = client.scheduler_info()
    assert client.nthreads() == dict.fromkeys(info["workers"], 1)
    assert (info["address"], info["n_workers"], info["total_threads"]) == (cluster.scheduler_address, 2, 2)
    assert len(client.scheduler_info(n_workers=1)["workers"]) == 1
    address, worker = next(iter(info["workers"].items()))
    assert client.nthreads(worker["name"]) == client.nthreads([address]) == {address: 1}
    assert "processes=2 threads=2" in repr(client)


def test_the_client_says_where_results_and_tasks_are(client):
    address = min(client.nthreads())
    stored = client.submit(bytes, 50_000, workers=address, key=("block-0123456789abcdef", 1))
    running = client.submit(time.sleep, 600, workers=address, pure=False)
    whimbrel.wait(stored)
    assert client.who_has([stored, running]) == {stored.key: (address,), running.key: ()}
    assert stored.key in client.has_what(address)[address]
    assert 50_000 <= client.nbytes(summary=False)[stored.key] == client.nbytes([stored.key])["block"] < 51_000
    wait_until(lambda: running.key in client.processing()[address])
    running.cancel()


def test_run_calls_each_worker(client):
    addresses = sorted(client.nthreads())
    assert client.run(lambda dask_worker: dask_worker.address) == {address: address for address in addresses}
    assert client.run(lambda x, y: x + y, 1, y=2, workers=addresses[:1]) == {addresses[0]: 3}
    with pytest.raises(ValueError, match="nobody"):
        client.run(os.getpid, workers=["nobody"])


def test_run_treats_errors_as_it_is_told(client):
    with pytest.raises(ZeroDivisionError):
        client.run(lambda: 1 / 0)
    assert [type(error) for error in client.run(lambda: 1 / 0, on_error="return").values()] == [
        ZeroDivisionError
    ] * 2
    assert client.run(lambda: 1 / 0, on_error="ignore") == {}


def test_wait_for_workers_says_how_many_came(client):
    client.wait_for_workers(2)
    with pytest.raises(whimbrel.WorkerStartTimeoutError, match="2 of 3 workers"):
        client.wait_for_workers(3, timeout="50ms")


def test_why_answers_for_every_state(client):
    address = min(client.nthreads())
    unfit = client.submit(inc, 1, resources={"GPU": 3}, pure=False)
    waiting = client.submit(inc, unfit)
    assert "GPU" in client.why(unfit) and "3" in client.why(unfit)
    assert unfit.key in client.why(waiting) and "GPU" in client.why(waiting.key)
    failed, finished = client.submit(int, "x"), client.submit(inc, 1, workers=address, pure=False)
    whimbrel.wait([failed, finished])
    assert "ValueError" in client.why(failed)
    assert "finished" in client.why(finished)
    running = client.submit(time.sleep, 600, workers=address, pure=False)
    wait_until(lambda: "has been running for" in client.why(running))
    running.cancel()
    assert "never-made" in client.why("never-made")


def test_a_time_limit_stops_a_task(client):
    future = client.options(time_limit="100ms").submit(time.sleep, 600, pure=False)
    with pytest.raises(whimbrel.TimeLimitError, match="time limit"):
        future.result()
    assert client.gather(client.options(time_limit=60, time_request="1ms").map(inc, [1, 2])) == [2, 3]


def test_options_book_room(client):
    assert "64" in client.why(client.options(cpus=64).submit(inc, 1, pure=False))
    assert "memory" in client.why(client.options(memory="900 TB").submit(inc, 1, pure=False))
    assert client.options(cpus=1, memory="1MB").submit(inc, 1, pure=False).result() == 2


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("time_limit", "30s", 30),
        ("time_limit", "1.5 hours", 5400),
        ("time_limit", "2m 10s", 130),
        ("time_limit", "100 ms", 0.1),
        ("time_request", "45", 45),
        ("time_request", timedelta(minutes=1), 60),
        ("memory", "8GB", 8 * 10**9),
        ("memory", "1.5 GiB", 3 * 2**29),
        ("memory", 2e9, 2 * 10**9),
    ],
)
def test_options_take_what_people_type(client, name, typed, meant):
    assert getattr(client.options(cpus=2).options(**{name: typed})._limits, name) == meant


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("time_limit", "soon"),
        ("time_limit", -1),
        ("time_request", []),
        ("memory", "lots"),
        ("memory", 0),
        ("cpus", 0.5),
    ],
)
def test_options_refuse_the_rest_by_name(client, name, typed):
    with pytest.raises((ValueError, TypeError), match=name):
        client.options(**{name: typed})


def test_a_crash_names_its_signal(own):
    future = own.submit(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(whimbrel.KilledWorker, match="SIGKILL") as caught:
        own.submit(inc, future).result()
    assert caught.value.task == future.key


def test_replicate_sets_the_number_of_replicas(client):
    futures = client.map(bytes, [10, 100_000], pure=False)
    client.replicate(futures)
    assert [len(holders) for holders in client.who_has(futures).values()] == [2, 2]
    client.replicate(futures, n=1)
    assert [len(holders) for holders in client.who_has(futures).values()] == [1, 1]
    with pytest.raises(ValueError, match="invalid literal"):
        client.replicate([client.submit(int, "x")])


def test_rebalance_spreads_results_evenly(client):
    values = [bytes([i]) * 100_000 for i in range(8)]
    futures = client.scatter(values, workers=min(client.nthreads()))
    client.rebalance(futures)
    holders = [address for addresses in client.who_has(futures).values() for address in addresses]
    assert [holders.count(address) for address in client.nthreads()] == [4, 4]
    assert client.gather(futures) == values


def test_a_retired_worker_hands_over_even_scattered_data(own):
    leaving, staying = sorted(own.nthreads())
    future = own.scatter(bytes(100_000), workers=leaving)
    assert list(own.retire_workers([leaving])) == [leaving]
    assert own.who_has([future]) == {future.key: (staying,)}
    assert own.retire_workers([staying]) == own.retire_workers() == {}
    assert list(own.nthreads()) == [staying]
    assert future.result() == bytes(100_000)


def test_restart_cancels_everything_and_replaces_executors(own):
    before = set(own.run(os.getpid).values())
    finished, running = own.submit(inc, 1), own.submit(time.sleep, 600)
    whimbrel.wait(finished)
    own.restart()
    assert finished.cancelled() and running.cancelled()
    assert not any(own.has_what().values())
    after = set(own.run(os.getpid).values())
    assert len(after) == 2 and not after & before
    assert own.submit(inc, 1).result() == 2


def test_versions_that_differ_are_named_in_one_warning(daemons, tmp_path):
    (tmp_path / "site/numpy-0.1.dist-info").mkdir(parents=True)
    (tmp_path / "site/pandas-0.2.dist-info").mkdir()
    scheduler = daemons.scheduler()
    for name in ("odd", "odder"):
        daemons.worker(scheduler.address, "--name", name, env={"PYTHONPATH": str(tmp_path / "site")})
    with pytest.warns(whimbrel.VersionMismatchWarning) as caught, Client(scheduler.address) as client:
        client.wait_for_workers(2)
        assert set(client.run(lambda: sys.version).values()) == {sys.version}
        client.nthreads()
    (warning,) = caught
    assert all(words in str(warning.message) for words in ("numpy", "0.1", "pandas", "0.2"))
