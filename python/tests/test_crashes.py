"""A crash costs one executor, and is charged only to the task that caused it."""

import ctypes
import os
import resource
import signal
import threading

import numpy as np
import pytest
from conftest import PATIENCE_S, is_alive, wait_until

import whimbrel


def start(workers=1, threads=1, **scheduler):
    options = {"dashboard_address": None, "set_as_default": False, "scheduler_kwargs": scheduler}
    return whimbrel.Client(n_workers=workers, threads_per_worker=threads, **options)


@pytest.fixture(scope="module")
def unforgiving():
    """Its first charge fails a task."""
    with start(allowed_failures=0) as client:
        yield client


def crash(how):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if how == "SIGSEGV":
        ctypes.string_at(0)
    elif how == "code 7":
        os._exit(7)
    os.kill(os.getpid(), getattr(signal, how))
    threading.Event().wait()


def count_run(file):
    with file.open("a") as runs:
        runs.write("x")
    return len(file.read_text())


@pytest.mark.parametrize("how", ["SIGSEGV", "SIGABRT", "SIGKILL", "SIGTERM", "SIGINT", "code 7"])
def test_a_crash_is_named_and_costs_no_stored_result(unforgiving, how):
    stored = unforgiving.submit(np.random.random, 100_000, pure=False)
    total = unforgiving.submit(np.sum, stored, pure=False).result()
    with pytest.raises(whimbrel.KilledWorker, match=how):
        unforgiving.submit(crash, how).result(PATIENCE_S)
    assert unforgiving.submit(np.sum, stored, pure=False).result() == total


def test_a_task_may_crash_three_times_by_default(tmp_path):
    def task(name, crashes):
        return crash("SIGKILL") if count_run(tmp_path / name) <= crashes else "survived"

    with start() as client:
        assert client.submit(task, "three", 3).result(PATIENCE_S) == "survived"
        assert isinstance(client.submit(task, "many", 100).exception(PATIENCE_S), whimbrel.KilledWorker)
    assert (tmp_path / "many").read_text() == "xxxx"


def test_tasks_queued_around_a_crash_run_once_and_are_never_charged(unforgiving, tmp_path):
    def task(number):
        if number % 500 == 499:
            crash("SIGKILL")
        with (tmp_path / "runs").open("a") as runs:
            print(number, file=runs)
        return number

    futures = unforgiving.map(task, range(2000))
    whimbrel.wait(futures, timeout=PATIENCE_S)
    survivors = [number for number in range(2000) if number % 500 != 499]
    assert unforgiving.gather(futures, errors="skip") == survivors
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == survivors


def test_of_tasks_that_ran_together_only_the_guilty_one_is_charged(tmp_path):
    def innocent():
        if count_run(tmp_path / "innocent") == 1:
            threading.Event().wait()
        return "fine"

    def guilty():
        wait_until(lambda: (tmp_path / "innocent").exists() and (tmp_path / "innocent").read_text())
        crash("SIGSEGV")

    with start(threads=2, allowed_failures=0) as client:
        first, second = client.submit(innocent), client.submit(guilty)
        assert isinstance(second.exception(PATIENCE_S), whimbrel.KilledWorker)
        assert first.result(PATIENCE_S) == "fine"


def test_an_idle_executor_that_is_killed_is_replaced_and_its_residents_remade(unforgiving):
    resident = unforgiving.submit(lambda: (threading.Lock(), os.getpid()), pure=False)
    pid = unforgiving.submit(lambda pair: pair[1], resident, pure=False).result()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))
    assert unforgiving.submit(lambda pair: pair[1], resident, pure=False).result(PATIENCE_S) != pid


def test_a_call_that_crashes_tells_its_caller(unforgiving):
    with pytest.raises(whimbrel.KilledWorker):
        unforgiving.run(crash, "SIGKILL")
    assert list(unforgiving.run(abs, -1).values()) == [1]


def test_a_task_that_closes_every_descriptor_costs_only_its_executor(unforgiving):
    whimbrel.wait(unforgiving.submit(os.closerange, 3, 1024), timeout=PATIENCE_S)
    assert unforgiving.gather(unforgiving.map(abs, range(-5, 0))) == [5, 4, 3, 2, 1]


def test_a_held_interpreter_lock_delays_no_heartbeat_fetch_or_queued_task(tmp_path):
    def task(number):
        if number == 1000:
            command = f"touch {tmp_path}/held; while [ ! -e {tmp_path}/go ]; do sleep 0.01; done"
            ctypes.PyDLL(None).system(command.encode())
        return number

    with start(workers=2) as client:
        workers = list(client.nthreads())
        stored = [client.submit(np.ones, 100_000, workers=[worker], pure=False) for worker in workers]
        whimbrel.wait(stored)
        futures = client.map(task, range(2000))
        holder = futures.pop(1000)
        wait_until((tmp_path / "held").exists)

        assert client.gather(futures) == [number for number in range(2000) if number != 1000]
        assert [array.sum() for array in client.gather(stored)] == [100_000] * 2

        def last_heard():
            return min(info["last_seen"] for info in client.scheduler_info()["workers"].values())

        before = last_heard()
        wait_until(lambda: last_heard() > before + 1.5)
        assert not holder.done()
        (tmp_path / "go").touch()
        assert holder.result() == 1000
