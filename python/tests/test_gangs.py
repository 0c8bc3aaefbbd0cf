"""Gangs from Python: how they start, wait, fail and stop."""

import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
from conftest import is_alive, wait_until

import whimbrel


@pytest.fixture(scope="module")
def cluster():
    with whimbrel.LocalCluster(n_workers=2, threads_per_worker=2, dashboard_address=None) as shared:
        yield shared


def address(comm=None, *_):
    return whimbrel.get_worker().address


def check_in(folder, name):
    """Leaves this process's id in a file of its own."""
    (folder / f"{name}.{os.getpid()}").touch()


def pids(folder, name="*"):
    return [int(path.suffix[1:]) for path in folder.glob(f"{name}.[0-9]*")]


def hold(folder, name="held"):
    check_in(folder, name)
    wait_until((folder / "go").exists)


def hold_rank(comm, folder):
    hold(folder, comm.rank)
    return comm.rank


def test_each_rank_has_a_fresh_process_that_knows_its_place_and_ends_with_it(client):
    def look(comm, shared, own):
        with open("/proc/self/environ") as file:
            at_start = dict(entry.partition("=")[::2] for entry in file.read().split("\0"))
        names = ("WHIMBREL_RANK", "WHIMBREL_SIZE", "WHIMBREL_LOCAL_RANK")
        return (comm.rank, comm.size, comm.local_rank, *map(at_start.get, names), shared, own), os.getpid()

    gang = client.gang(look, client.submit(abs, -7), per_rank=["a", "b", "c"])
    seen, processes = zip(*gang.result(), strict=True)
    assert seen == tuple((rank, 3, rank, str(rank), "3", str(rank), 7, "abc"[rank]) for rank in range(3))
    assert len({*processes, *client.run(os.getpid).values()}) == 5
    wait_until(lambda: not any(map(is_alive, processes)))
    assert client.submit(len, gang).result() == 3


def test_results_of_every_kind_are_listed_by_rank(client):
    values = [np.arange(100_000.0), {"set": {1}}, None]
    first, *rest = client.gang(lambda comm, value: value, per_rank=values).result()
    assert rest == values[1:] and np.array_equal(first, values[0]) and first.flags.writeable


def test_a_result_that_cannot_leave_its_process_fails_its_rank(client):
    with pytest.raises(TypeError, match=r"(?s)pickle.*rank 0"):
        client.gang(lambda comm: threading.Lock(), size=1).result()


def test_futures_draw_ranks_to_their_data_and_spread_uses_every_worker(client):
    a, b = client.scheduler_info()["workers"]
    homes = [b, a, b]
    parts = [client.submit(bytes, 10, workers=home, pure=False) for home in homes]
    assert client.gang(address, per_rank=parts).result() == homes
    assert sorted(client.gang(address, size=2, spread=True).result()) == sorted([a, b])
    assert client.gang(address, size=2, workers=a).result() == [a, a]


def test_a_gang_that_does_not_fit_says_so_and_holds_nothing_up(client, tmp_path):
    large = client.gang(hold_rank, tmp_path, size=5, priority=9)
    assert client.gang(lambda comm: comm.rank, size=1).result() == [0]
    assert client.submit(abs, -1).result() == 1
    assert "needs 5 slots, and has only 4 available" in client.why(large)
    assert not pids(tmp_path)


def test_no_rank_starts_until_all_can_and_later_tasks_do_not_take_the_room(client, tmp_path):
    blocker = client.submit(hold, tmp_path)
    wait_until(lambda: pids(tmp_path))
    gang = client.gang(lambda comm: (time.time(), comm.barrier()), size=4)
    later = client.map(lambda _: time.time(), range(50), pure=False)
    assert client.submit(abs, -2, priority=1, pure=False).result() == 2
    assert "needs 4 slots, and has 3 available now" in client.why(gang)
    assert not any(future.done() for future in later)
    opened = time.time()
    (tmp_path / "go").touch()
    starts = [start for start, _ in gang.result()]
    assert opened < min(starts) and max(starts) < min(client.gather(later))
    blocker.result()


def test_gangs_that_do_not_fit_together_take_turns_by_priority(client, tmp_path):
    first = client.gang(hold_rank, tmp_path, size=3)
    wait_until(lambda: len(pids(tmp_path)) == 3)
    low, high = (
        client.gang(lambda comm: max(comm.allgather(time.time())), size=3, priority=p) for p in (0, 1)
    )
    # The slot that is left is no use to either until the first has ended.
    assert client.submit(abs, -3, pure=False).result() == 3
    (tmp_path / "go").touch()
    assert first.result() == [0, 1, 2]
    assert high.result()[0] < low.result()[0]


@pytest.mark.parametrize(
    ("how", "error", "text"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "rank 1"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), whimbrel.KilledWorker, "rank 1 of 3: .*SIGKILL"),
    ],
)
def test_the_first_cause_is_reported_and_the_others_are_stopped(client, tmp_path, how, error, text):
    def work(comm):
        check_in(tmp_path, comm.rank)
        comm.barrier()
        if comm.rank == 1:
            how()
        return comm.barrier() if comm.rank == 0 else time.sleep(1000)

    gang = client.gang(work, size=3)
    with pytest.raises(error, match=text):
        gang.result()
    assert "rank 1 of 3" in client.why(gang)
    assert len(pids(tmp_path)) == 3
    wait_until(lambda: not any(map(is_alive, pids(tmp_path))))


def test_a_retry_restarts_every_rank_with_inputs_that_only_the_gang_still_needs(client, tmp_path):
    def stumble(comm, own):
        check_in(tmp_path, comm.rank)
        if comm.rank == 1 and len(pids(tmp_path, 1)) < 3:
            # Rank 0 has finished by then, and its process has ended.
            wait_until(lambda: len(pids(tmp_path, 0)) == len(pids(tmp_path, 1)))
            wait_until(lambda: not any(map(is_alive, pids(tmp_path, 0))))
            raise OSError("not yet")
        return own

    gang = client.gang(stumble, per_rank=client.scatter(["a", "b"], hash=False), retries=2)
    assert gang.result() == ["a", "b"]
    assert len(pids(tmp_path)) == 6


def test_a_failed_gang_is_retried_by_hand_as_a_whole(client, tmp_path):
    gang = client.gang(lambda comm: (tmp_path / "mended").read_text() if comm.rank else "", size=2)
    assert isinstance(gang.exception(), FileNotFoundError)
    (tmp_path / "mended").write_text("well")
    gang.retry()
    assert gang.result() == ["", "well"]


def test_a_failed_input_fails_the_gang_before_any_rank_starts(client, tmp_path):
    with pytest.raises(ValueError, match="invalid literal"):
        client.gang(lambda comm, _: check_in(tmp_path, 0), per_rank=[1, client.submit(int, "x")]).result()
    assert not pids(tmp_path)


def test_cancel_stops_every_rank(client, tmp_path):
    gang = client.gang(hold_rank, tmp_path, size=2)
    wait_until(lambda: len(pids(tmp_path)) == 2)
    assert "is running 2 of its ranks" in client.why(gang)
    gang.cancel()
    with pytest.raises(CancelledError):
        gang.result()
    wait_until(lambda: not any(map(is_alive, pids(tmp_path))))


def test_a_time_limit_kills_ranks_that_take_no_notice(client):
    def stubborn(comm):
        while True:
            with contextlib.suppress(BaseException):
                time.sleep(1000)

    with pytest.raises(whimbrel.TimeLimitError, match=r"rank [01] of 2"):
        client.options(time_limit=0.5).gang(stubborn, size=2).result()


def test_dropping_the_future_lets_a_running_gang_finish(client, tmp_path):
    def work(comm):
        hold(tmp_path, "held")
        comm.barrier()
        check_in(tmp_path, "done")

    gang = client.gang(work, size=2)
    wait_until(lambda: len(pids(tmp_path)) == 2)
    key = gang.key
    del gang
    wait_until(lambda: "not known" in client.why(key))
    (tmp_path / "go").touch()
    wait_until(lambda: len(pids(tmp_path, "done")) == 2)


def test_a_gang_has_the_logs_of_its_ranks(client):
    gang = client.gang(lambda comm: print("from", comm.rank), size=2)
    gang.result()
    assert gang.logs().stdout == "from 0\nfrom 1\n"


def test_ranks_can_import_what_was_uploaded(client, tmp_path):
    module = tmp_path / f"uploaded_{os.getpid()}.py"
    module.write_text("ANSWER = 42")
    client.upload_file(str(module), load=False)
    assert client.gang(lambda comm, name: __import__(name).ANSWER, module.stem, size=1).result() == [42]
    assert module.stem not in sys.modules


def test_ranks_run_on_threads_without_processes():
    with whimbrel.Client(processes=False, threads_per_worker=2, dashboard_address=None) as client:
        gang = client.gang(lambda comm: (comm.allgather(comm.rank), os.getpid()), size=2)
        assert gang.result() == [([0, 1], os.getpid())] * 2


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({}, TypeError, "size="),
        ({"size": 0}, ValueError, "between 1 and 1024"),
        ({"size": 10**9}, ValueError, "between 1 and 1024"),
        ({"size": "2"}, TypeError, "whole number"),
        ({"per_rank": []}, ValueError, "not 0"),
        ({"per_rank": iter(int, 1)}, ValueError, "1024"),
        ({"per_rank": "ab"}, TypeError, "str"),
        ({"size": 3, "per_rank": [1, 2]}, ValueError, "2 items"),
        ({"size": 2, "topology": "ring"}, ValueError, "ring"),
        ({"size": 2, "framework": "keras"}, ValueError, "keras"),
        ({"size": 2, "resources": {"GPU": 0.5}}, ValueError, "whole number"),
    ],
)
def test_bad_arguments_are_named(client, arguments, error, text):
    with pytest.raises(error, match=text):
        client.gang(address, **arguments)
