"""`cancel` and `time_limit` stop running code, and nothing outlives what started it."""

import asyncio
import ctypes
import gc
import os
import signal
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pytest
from conftest import PATIENCE_S, is_alive, wait_until

import whimbrel


def start(threads=1, **options):
    options = {"n_workers": 1, "dashboard_address": None, "set_as_default": False, **options}
    return whimbrel.Client(threads_per_worker=threads, **options)


@pytest.fixture(scope="module")
def single_slot():
    with start() as client:
        yield client


def executor_pid(client):
    return client.submit(os.getpid, pure=False).result(PATIENCE_S)


def sleeps(started):
    started.touch()
    time.sleep(1000)


def loops(started):
    started.touch()
    while True:
        pass


async def awaits(started):
    started.touch()
    await asyncio.sleep(1000)


def ignores_interrupts(started):
    while True:
        try:
            loops(started)
        except BaseException:
            time.sleep(1000)


def blocks_signals_in_native_code(started):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    # `PyDLL` keeps the interpreter lock through each call.
    ctypes.PyDLL(None).system(f"touch {started}; sleep 1000".encode())


POLITE = [sleeps, loops, awaits]
STUBBORN = [ignores_interrupts, blocks_signals_in_native_code]


def test_cancel_spares_an_executor_that_collects_garbage_as_its_threads_are_listed(tmp_path):
    def collect_often():
        # Freeing a `local` takes the lock that Python 3.11 holds while it lists threads.
        # No Python code runs in this callback, where an interrupt would be dropped.
        gc.callbacks.append(type("Local", (threading.local,), {"__init__": {}.__setitem__}))
        gc.set_threshold(1)
        for _ in range(4):
            threading.Thread(target=make_frames, daemon=True).start()

    def make_frames():
        while True:
            (lambda: time.sleep(0.001))()

    with start() as client:
        pid = executor_pid(client)
        client.run(collect_often)
        for attempt in range(5):
            future = client.submit(sleeps, started := tmp_path / str(attempt))
            wait_until(started.exists)
            future.cancel()
            assert executor_pid(client) == pid


@pytest.mark.parametrize("task", POLITE + STUBBORN)
def test_cancel_frees_the_slot_and_keeps_stored_results(single_slot, tmp_path, task):
    stored = single_slot.submit(np.random.random, 100_000, pure=False)
    total, pid = single_slot.submit(np.sum, stored, pure=False).result(), executor_pid(single_slot)
    future = single_slot.submit(task, tmp_path / "started")
    wait_until((tmp_path / "started").exists)
    future.cancel()
    with pytest.raises(CancelledError):
        future.result()
    assert (executor_pid(single_slot) == pid) == (task in POLITE)
    assert single_slot.submit(np.sum, stored, pure=False).result() == total


@pytest.mark.parametrize("task", [sleeps, loops, blocks_signals_in_native_code])
def test_a_time_limit_fails_the_task_and_frees_the_slot(single_slot, tmp_path, task):
    future = single_slot.options(time_limit="200ms").submit(task, tmp_path / "started")
    error = future.exception(PATIENCE_S)
    assert isinstance(error, TimeoutError) and "limit" in str(error)
    assert is_alive(executor_pid(single_slot))


def test_a_cancelled_task_runs_its_cleanup_in_full(single_slot, tmp_path):
    def task():
        try:
            sleeps(tmp_path / "started")
        finally:
            start = time.monotonic()
            time.sleep(0.05)
            (tmp_path / "cleaned").write_text(str(time.monotonic() - start >= 0.05))

    future = single_slot.submit(task)
    wait_until((tmp_path / "started").exists)
    future.cancel()
    executor_pid(single_slot)
    assert (tmp_path / "cleaned").read_text() == "True"


def test_an_interrupt_never_reaches_the_next_task(single_slot):
    def spin(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass
        return seconds

    # The limit and the task's own end race each other.
    limited, durations = single_slot.options(time_limit="2ms"), [i / 10_000 for i in range(20, 120)]
    pairs = [
        (limited.submit(spin, seconds, pure=False), single_slot.submit(spin, seconds))
        for seconds in durations
    ]
    assert single_slot.gather([unlimited for _, unlimited in pairs]) == durations
    assert {type(future.exception()) for future, _ in pairs} <= {whimbrel.TimeLimitError, type(None)}


def test_an_interrupt_waits_for_an_import_to_finish(single_slot, tmp_path):
    source = f"import time\nopen({str(tmp_path / 'started')!r}, 'w').close()\ntime.sleep(0.3)\n"
    (tmp_path / "slow_import.py").write_text(source)

    def task():
        import sys

        sys.path.append(str(tmp_path))
        __import__("slow_import")
        time.sleep(1000)

    future = single_slot.submit(task)
    wait_until((tmp_path / "started").exists)
    future.cancel()
    assert single_slot.submit(lambda: "slow_import" in __import__("sys").modules).result(PATIENCE_S)


def test_cancelling_a_task_that_waits_leaves_its_input_running(single_slot, tmp_path):
    def gate():
        with (tmp_path / "runs").open("a") as runs:
            runs.write("x")
        wait_until((tmp_path / "go").exists)
        return 1

    source = single_slot.submit(gate)
    consumer = single_slot.submit(lambda _: (tmp_path / "consumed").touch(), source)
    wait_until((tmp_path / "runs").exists)
    consumer.cancel()
    assert consumer.cancelled()
    single_slot.nthreads()
    (tmp_path / "go").touch()
    assert source.result() == 1
    executor_pid(single_slot)
    assert (tmp_path / "runs").read_text() == "x" and not (tmp_path / "consumed").exists()


def test_dropping_a_future_stops_nothing(single_slot, tmp_path):
    def task():
        (tmp_path / "started").touch()
        wait_until((tmp_path / "go").exists)
        (tmp_path / "ended").touch()

    future = single_slot.submit(task)
    wait_until((tmp_path / "started").exists)
    del future
    wait_until(lambda: not single_slot.who_has())
    (tmp_path / "go").touch()
    wait_until((tmp_path / "ended").exists)


def test_bystanders_of_a_forced_stop_rerun_uncharged(tmp_path):
    def bystander():
        if (tmp_path / "first").exists():
            return "again"
        sleeps(tmp_path / "first")

    with start(threads=2, scheduler_kwargs={"allowed_failures": 0}) as client:
        innocent, stubborn = client.submit(bystander), client.submit(ignores_interrupts, tmp_path / "started")
        wait_until(lambda: (tmp_path / "first").exists() and (tmp_path / "started").exists())
        stubborn.cancel()
        assert innocent.result(PATIENCE_S) == "again"


def test_a_task_on_a_thread_of_this_process_is_interrupted_too(tmp_path):
    with start(processes=False) as client:
        future = client.submit(loops, tmp_path / "started")
        wait_until((tmp_path / "started").exists)
        future.cancel()
        assert executor_pid(client) == os.getpid()


FAMILY = """
    import ctypes, os, subprocess, sys, time
    from whimbrel import Client

    def family():
        child = subprocess.Popen(["sleep", "1000"])
        escaped = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        bare = subprocess.Popen(["/bin/sleep", "1000"], env={}, process_group=0)
        orphan = subprocess.check_output("setsid sleep 1000 >/dev/null 2>&1 & echo $!", shell=True, text=True)
        print(os.getpid(), child.pid, escaped.pid, bare.pid, orphan.strip())
        ctypes.PyDLL(None).sleep(1000)

    client = Client(n_workers=1, threads_per_worker=1, dashboard_address=None)
    if "fork" in sys.argv and os.fork() == 0:
        os.read(0, 1)  # Holds every socket of the daemon open until the test ends.
        os._exit(0)
    future = client.submit(family)
    sys.stdin.readline()
"""


@pytest.mark.parametrize("ending", ["exit", "kill script", "fork and kill script", "kill executor"])
def test_no_process_outlives_its_executor_or_script(start_script, ending):
    script = start_script(FAMILY, *ending.split())
    pids = [int(pid) for pid in script.stdout.readline().split()]
    try:
        assert len(pids) == 5 and all(map(is_alive, pids))
        if ending == "exit":
            script.stdin.close()
        else:
            os.kill(pids[0] if ending == "kill executor" else script.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, pids)))
    finally:
        for pid in filter(is_alive, pids):
            os.kill(pid, signal.SIGKILL)


def test_orphans_that_have_ended_do_not_pile_up(single_slot):
    def orphan_many():
        os.system("for i in $(seq 100); do true & done")
        return os.getpid()

    pid = single_slot.submit(orphan_many).result()
    wait_until(lambda: len(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()) <= 32)
