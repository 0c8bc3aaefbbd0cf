"""What user code can do inside an executor, and what it finds there."""

import asyncio
import os
import sys
import threading
import time

import numpy as np
import pytest
from conftest import wait_until

import whimbrel
from whimbrel import get_worker, rejoin, secede
from whimbrel._executor.versions import describe_mismatch, installed


@pytest.fixture(scope="module", params=["processes", "threads"])
def single_slot(request):
    processes = request.param == "processes"
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with whimbrel.Client(processes=processes, set_as_default=False, **options) as client:
        yield client


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), GeneratorExit(), StopIteration(1)])
def test_a_task_that_raises_anything_runs_once_and_keeps_its_executor(single_slot, tmp_path, error):
    def task():
        with (tmp_path / "runs").open("a") as runs:
            runs.write("x")
        raise error

    pid = single_slot.submit(os.getpid, pure=False).result()
    assert type(single_slot.submit(task).exception()) is type(error)
    assert (tmp_path / "runs").read_text() == "x"
    assert single_slot.submit(os.getpid, pure=False).result() == pid


def test_a_task_knows_its_worker_and_key(single_slot):
    def task():
        worker = get_worker()
        return worker.address, worker.nthreads, worker.scheduler.address, worker.get_current_task()

    [address] = single_slot.nthreads()
    seen = single_slot.submit(task, key=("block", 1)).result()
    assert seen == (address, 1, single_slot.scheduler.address, ("block", 1))
    named = single_slot.submit(task, pure=False)
    assert named.result()[-1] == named.key
    with pytest.raises(ValueError, match="No worker found"):
        get_worker()


def test_a_slot_keeps_its_thread_state_from_task_to_task(single_slot):
    def count(_):
        local = vars(get_worker()).setdefault("local", threading.local())
        local.count = getattr(local, "count", 0) + 1
        return local.count

    assert [single_slot.submit(count, i).result() for i in range(3)] == [1, 2, 3]


def test_run_shares_the_worker_with_tasks_and_takes_no_slot(single_slot):
    def open_gate(dask_worker):
        vars(dask_worker).setdefault("gate", threading.Event()).set()
        return dask_worker.address

    waiting = single_slot.submit(lambda: vars(get_worker()).setdefault("gate", threading.Event()).wait())
    wait_until(lambda: all(single_slot.run(lambda dask_worker: hasattr(dask_worker, "gate")).values()))
    assert single_slot.run(open_gate) == {address: address for address in single_slot.nthreads()}
    assert waiting.result() is True


def test_async_tasks_and_calls_share_a_loop_that_outlives_their_errors(single_slot):
    async def loop_id(error=None):
        await asyncio.sleep(0)
        if error:
            raise error
        return id(asyncio.get_running_loop()), get_worker().address

    seen = single_slot.submit(loop_id).result()
    assert isinstance(single_slot.submit(loop_id, SystemExit(1)).exception(), SystemExit)
    assert list(single_slot.run(loop_id).values()) == [seen]


def test_run_without_wait_leaves_the_function_running(single_slot):
    async def background(dask_worker):
        while not hasattr(dask_worker, "go"):
            await asyncio.sleep(0.01)
        dask_worker.went = True

    single_slot.run(background, wait=False)
    single_slot.run(lambda dask_worker: setattr(dask_worker, "go", True))
    wait_until(lambda: all(single_slot.run(lambda dask_worker: hasattr(dask_worker, "went")).values()))


def test_a_call_that_fails_or_will_not_pickle_tells_its_caller(single_slot):
    with pytest.raises(ZeroDivisionError):
        single_slot.run(lambda: 1 / 0)
    with pytest.raises(TypeError, match="lock"):
        single_slot.run(threading.Lock)


@pytest.mark.parametrize("size", [0, 5000, (256 << 10) - 8, 256 << 10, 5 << 20])
def test_values_and_errors_of_any_size_come_back(single_slot, size):
    def fail(data):
        raise ValueError(data[:500_000])

    data = os.urandom(size)
    made = single_slot.submit(lambda data: data[::-1], data)
    assert single_slot.submit(lambda data: data[::-1], made).result() == data
    assert single_slot.submit(fail, made).exception().args == (data[::-1][:500_000],)
    assert list(single_slot.run(lambda data: data, data).values()) == [data]


@pytest.mark.parametrize("length", [10, 100_000])
def test_each_consumer_gets_its_own_writable_input(single_slot, length):
    def bump(array):
        array += 1
        return int(array.sum())

    zeros = single_slot.submit(np.zeros, length, pure=False)
    assert (
        single_slot.gather([single_slot.submit(bump, zeros, pure=False) for _ in range(20)]) == [length] * 20
    )
    assert not zeros.result().any()


def test_a_failure_in_mid_chain_fails_only_what_follows(single_slot):
    def step(x):
        if x == 500:
            raise ValueError(x)
        return x + 1

    chain = [single_slot.submit(step, 0)]
    for _ in range(999):
        chain.append(single_slot.submit(step, chain[-1]))
    assert chain[-1].exception().args == (500,)
    assert single_slot.gather(chain[:500]) == list(range(1, 501))


def test_a_result_that_will_not_pickle_serves_tasks_until_it_is_freed(single_slot, tmp_path):
    class Handle:
        def __init__(self):
            self.lock = threading.Lock()

        def __del__(self):
            (tmp_path / "freed").touch()

    handle = single_slot.submit(Handle, pure=False)
    assert single_slot.submit(lambda handle: handle.lock.locked(), handle).result() is False
    with pytest.raises(TypeError, match="lock"):
        handle.result()
    assert single_slot.submit(lambda handle: handle.lock.acquire(), handle).result() is True
    handle.release()
    wait_until((tmp_path / "freed").exists)


def test_a_task_that_secedes_lets_others_run_on_its_slot(single_slot, tmp_path):
    def waiter(name):
        secede()
        (tmp_path / name).touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        rejoin()
        return name

    waiters = single_slot.map(waiter, "abc")
    wait_until(lambda: len(list(tmp_path.iterdir())) == 3)
    single_slot.submit((tmp_path / "go").touch).result()
    assert single_slot.gather(waiters) == list("abc")
    with pytest.raises(ValueError, match="not running a task"):
        single_slot.run(secede)


def test_slots_run_that_many_tasks_at_once():
    def meet(_):
        return vars(get_worker()).setdefault("barrier", threading.Barrier(4)).wait(60)

    with whimbrel.Client(n_workers=1, threads_per_worker=4, dashboard_address=None) as client:
        assert sorted(client.gather(client.map(meet, range(40)))) == sorted([0, 1, 2, 3] * 10)


def test_sleep_keeps_its_meaning_in_a_task(client):
    def task():
        start = time.monotonic()
        time.sleep(0.02)
        return time.monotonic() - start >= 0.02, time.sleep

    assert client.submit(task).result() == (True, time.sleep)
    assert isinstance(client.submit(time.sleep, -1).exception(), ValueError)
    assert isinstance(client.submit(time.sleep, "1").exception(), TypeError)


def test_tasks_start_processes_of_their_own(run_script):
    source = """
        import concurrent.futures, multiprocessing, os, subprocess, sys, warnings
        from whimbrel import Client

        def pool(method):
            warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
            context = multiprocessing.get_context(method)
            with context.Pool(2) as pool:
                first = pool.map(abs, [-1, -2])
            with concurrent.futures.ProcessPoolExecutor(2, mp_context=context) as pool:
                return first + list(pool.map(abs, [-3]))

        def descriptors():
            return subprocess.check_output(["ls", "/proc/self/fd"], close_fds=False, text=True).split()

        def fork(end):
            warnings.simplefilter("ignore", DeprecationWarning)
            if child := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            return end(7)

        with Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
            assert client.gather(client.map(pool, ["fork", "spawn", "forkserver"])) == [[1, 2, 3]] * 3
            assert client.submit(descriptors).result() == ["0", "1", "2", "3"]
            assert client.gather(client.map(fork, [str, sys.exit])) == [0, 7]
    """
    run_script(source)


def test_prints_reach_the_script_before_the_result_and_input_is_empty(run_script):
    source = """
        import ctypes, sys
        from whimbrel import Client

        print("imported", flush=True)
        with Client(n_workers=1, dashboard_address=None) as client:
            client.submit(print, "task", end=" ").result()
            print("script", flush=True)
            client.run(print, "call", end=" ")
            client.submit(lambda: ctypes.CDLL(None).puts(b"native")).result()
            print(repr(client.submit(lambda: sys.stdin.read()).result()))
    """
    assert run_script(source).stdout == "imported\ntask script\ncall native\n''\n"


def test_an_executor_starts_with_few_imports_and_none_from_the_working_folder(run_script, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/resource.py").write_text("raise SystemExit('shadowed')")
    source = """
        import os
        from whimbrel import Client

        os.chdir("elsewhere")
        with Client(n_workers=1, dashboard_address=None) as client:
            print(*client.submit(eval, "list(__import__('sys').modules)", {}).result())
    """
    assert not {"asyncio", "numpy", "dask", "tblib", "whimbrel._client"} & set(
        run_script(source).stdout.split()
    )


def test_exit_handlers_run_when_the_cluster_closes(tmp_path):
    import atexit

    with whimbrel.Client(n_workers=1, dashboard_address=None) as client:
        client.submit(lambda: atexit.register((tmp_path / "closed").touch) and None).result()
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize("processes", [True, False])
@pytest.mark.parametrize(
    "body", ["pass", "time.sleep(0.001)", "with contextlib.suppress(BaseException): spin()"]
)
def test_a_script_ends_quietly_while_its_task_runs(run_script, processes, body):
    source = f"""
        import contextlib, os, time
        from whimbrel import Client

        def spin():
            while True:
                time.sleep(0.001)

        def task():
            open("started", "w").close()
            while True:
                {body}

        client = Client(n_workers=1, processes={processes}, dashboard_address=None)
        future = client.submit(task)
        while not os.path.exists("started"):
            time.sleep(0.01)
    """
    run_script(source)


def test_versions_are_those_of_the_imported_packages():
    versions = installed()
    assert versions["numpy"] == np.__version__
    assert versions["python"] == sys.version.split()[0]


def test_only_versions_that_matter_are_named():
    own = installed()
    patch_level = {**own, "python": f"{sys.version_info[0]}.{sys.version_info[1]}.99"}
    assert describe_mismatch({"a": own, "b": patch_level, "c": {}}) is None
    text = describe_mismatch({"a": own, **{f"w{i}": {**own, "numpy": "1.0"} for i in range(5)}})
    assert f"numpy: {np.__version__} here; 1.0 on w0, w1, w2 and 2 more" in text


def test_closed_executors_on_threads_leave_no_thread_or_link(run_script):
    source = """
        import gc, os, threading, time
        from whimbrel import Client, get_worker

        async def nothing():
            pass

        def use_a_cluster():
            with Client(processes=False, n_workers=1, threads_per_worker=2, dashboard_address=None) as client:
                resident = client.submit(get_worker)
                client.submit(id, resident).result()
                client.run(nothing)

        def settled():
            gc.collect()
            return threading.active_count() == 1 and "whimbrel-link" not in open("/proc/self/maps").read()

        for _ in range(3):
            use_a_cluster()
        while not settled():
            time.sleep(0.01)
    """
    run_script(source)
