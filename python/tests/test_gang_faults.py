"""Gangs on daemons that are killed."""

import os

import pytest
from conftest import is_alive, kill_group, wait_until
from test_gangs import hold, pids

import whimbrel


def attempt(comm, folder):
    """Rank 0 finishes at once, and the others when they are let go."""
    everyone = comm.allgather(os.getpid())
    if comm.rank:
        hold(folder, comm.rank)
    return everyone, whimbrel.get_worker().name


def started(daemons, *flags, names="ab"):
    scheduler = daemons.scheduler(*flags)
    workers = {name: daemons.worker(scheduler.address, "--name", name) for name in names}
    client = whimbrel.Client(scheduler.address)
    client.wait_for_workers(len(names))
    return scheduler, workers, client


def on(client, names):
    """Arguments that draw ranks to these workers."""
    return [client.submit(str, name, workers=name, allow_other_workers=True) for name in names]


@pytest.mark.parametrize("victim", ["a", "b"], ids=["a rank's result", "a running rank"])
def test_losing_part_of_a_gang_with_its_worker_redoes_all_of_it_uncharged(daemons, tmp_path, victim):
    _, workers, client = started(daemons, names="abc")
    with client:
        gang = client.gang(lambda comm, _: attempt(comm, tmp_path), per_rank=on(client, "ab"))
        [first] = wait_until(lambda: pids(tmp_path))
        wait_until(lambda: "is running 1 of its ranks" in client.why(gang))
        kill_group(workers[victim])
        wait_until(lambda: len(pids(tmp_path)) == 2)
        assert "attempt 2" in client.why(gang)
        (tmp_path / "go").touch()
        (seen_by_0, name_0), (seen_by_1, name_1) = gang.result()
        assert seen_by_0 == seen_by_1 and first not in seen_by_0
        assert {name_0, name_1} == {"a", "b", "c"} - {victim}
        wait_until(lambda: not is_alive(first))


def test_a_restarted_scheduler_carries_on_with_a_gang_and_starts_the_one_that_waited(daemons, tmp_path):
    flags = ("--state-dir", tmp_path / "state")
    scheduler, _, client = started(daemons, *flags)
    with client:
        running = client.gang(attempt, tmp_path, size=2)
        waiting = client.gang(lambda comm: comm.allgather(comm.rank), size=2)
        [first] = wait_until(lambda: pids(tmp_path))
        wait_until(lambda: "is running 1 of its ranks" in client.why(running))
        kill_group(scheduler)
        daemons.scheduler(*flags, port=scheduler.address.rpartition(":")[2])
        wait_until(lambda: "is running 1 of its ranks" in client.why(running))
        (tmp_path / "go").touch()
        assert [everyone[1] for everyone, _ in running.result()] == [first, first]
        assert waiting.result() == [[0, 1], [0, 1]]
        assert pids(tmp_path) == [first]
