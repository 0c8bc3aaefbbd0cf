"""A scheduler with a state directory, as a Python client sees it."""

import operator
from pathlib import Path

import pytest
from conftest import small_disk, wait_until

import whimbrel


def restart(daemons, scheduler, state):
    scheduler.kill()
    scheduler.wait()
    return daemons.scheduler("--state-dir", state, port=scheduler.address.rpartition(":")[2])


def test_futures_and_scattered_data_outlive_the_scheduler_and_nothing_runs_twice(daemons, tmp_path):
    def noted(n, *inputs):
        with open(tmp_path / "runs", "a") as runs:
            runs.write(f"{n}\n")
        return 1 // n + sum(inputs)

    scheduler = daemons.scheduler("--state-dir", tmp_path / "state")
    daemons.worker(scheduler.address)
    with whimbrel.Client(scheduler.address) as client:
        scattered = client.scatter(100)
        failed, done = client.map(noted, [0, 1])
        whimbrel.wait([failed, done])
        waiting = client.submit(noted, 2, done, scattered, resources={"later": 1})
        scheduler = restart(daemons, restart(daemons, scheduler, tmp_path / "state"), tmp_path / "state")
        daemons.worker(scheduler.address, "--resources", "later=1")
        assert (waiting.result(), scattered.result()) == (101, 100)
        with pytest.raises(ZeroDivisionError):
            client.submit(abs, failed).result()
    assert sorted((tmp_path / "runs").read_text().split()) == ["0", "1", "2"]


def test_the_journal_shrinks_with_the_live_work_and_is_private(daemons, tmp_path):
    journal = tmp_path / "state" / "journal"
    scheduler = daemons.scheduler("--state-dir", journal.parent)
    daemons.worker(scheduler.address)
    with whimbrel.Client(scheduler.address) as client:
        kept = client.submit(operator.add, 1, 2)
        futures = client.map(len, [b"%10000d" % n for n in range(1000)])
        whimbrel.wait(futures)
        wait_until(lambda: journal.stat().st_size > 10_000_000)
        del futures
        wait_until(lambda: journal.stat().st_size < 10_000)
        restart(daemons, scheduler, journal.parent)
        assert client.submit(operator.neg, kept).result() == -3
    assert journal.stat().st_mode & 0o777 == 0o600


def test_a_full_disk_refuses_new_work_until_there_is_room(daemons, tmp_path):
    disk, prefix = small_disk(tmp_path, "1m")
    scheduler = daemons.scheduler("--state-dir", disk / "state", prefix=prefix)
    daemons.worker(scheduler.address)
    filler = Path(f"/proc/{scheduler.pid}/root{disk}/filler")

    with whimbrel.Client(scheduler.address) as client:

        def attempt():
            return client.submit(len, bytes(5000), pure=False).exception()

        before = client.submit(bytes, 10_000)
        whimbrel.wait(before)
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(2**20))
        refusal = str(wait_until(attempt))
        assert "takes no new work" in refusal
        assert f"{disk}/state/journal: No space left" in refusal
        with pytest.raises(Exception, match="takes no new work"):
            whimbrel.Client(scheduler.address)
        assert before.result() == bytes(10_000)
        filler.unlink()
        wait_until(lambda: attempt() is None)


def test_a_journal_that_fills_its_own_disk_refuses_without_blocking_and_recovers(daemons, tmp_path):
    disk, prefix = small_disk(tmp_path, "1m")
    scheduler = daemons.scheduler("--state-dir", disk / "state", prefix=prefix)
    daemons.worker(scheduler.address)
    with whimbrel.Client(scheduler.address) as client:
        accepted = []
        while (future := client.submit(len, b"%50000d" % len(accepted))).exception() is None:
            accepted.append(future)
        # More than a client may have waiting for the journal.
        refused = client.map(len, [b"%50000d" % -n for n in range(1, 1500)])
        assert "takes no new work" in str(refused[-1].exception())
        del accepted, future, refused
        wait_until(lambda: client.submit(abs, -1, pure=False).exception() is None)


def test_a_client_never_gets_a_result_of_the_cluster_that_took_over_its_worker(daemons, tmp_path):
    first = daemons.scheduler()
    daemons.start("worker", "--scheduler-file", first.scheduler_file, "--nthreads", 1)
    with whimbrel.Client(first.address) as old:
        ours = old.submit(operator.mul, b"A", 10_000)
        whimbrel.wait(ours)
        first.kill()
        second = daemons.scheduler()
        second.scheduler_file.replace(first.scheduler_file)
        with whimbrel.Client(second.address) as new:
            theirs = new.submit(operator.mul, b"B", 10_000)
            assert theirs.result() == b"B" * 10_000
            with pytest.raises(TimeoutError):
                ours.result(timeout=0.5)
