"""Scripts as users write them, each in a process of its own. ``run_script`` requires a silent stderr."""

import os
import signal

import pytest
from conftest import is_alive, wait_until


def test_a_script_needs_no_main_guard_and_may_define_classes(run_script, tmp_path):
    (tmp_path / "beside.py").write_text("def double(x):\n    return 2 * x\n")
    output = run_script("""
        import dataclasses
        import beside
        from whimbrel import Client

        print("started")

        @dataclasses.dataclass
        class Point:
            x: int

        class Refused(Exception):
            pass

        def move(point):
            print("moving", point.x)
            if point.x < 0:
                raise Refused(point.x)
            return Point(beside.double(point.x))

        client = Client(n_workers=2, dashboard_address=None)
        assert client.submit(move, client.submit(move, Point(1))).result() == Point(4)
        assert client.submit(beside.double, 4).result() == 8
        assert type(client.submit(move, Point(-1)).exception()) is Refused
    """)
    assert sorted(output.stdout.splitlines()) == ["moving -1", "moving 1", "moving 2", "started"]


def test_a_script_that_never_closes_leaves_nothing_running(run_script):
    output = run_script("""
        import asyncio, os, time
        from whimbrel import Client

        client = Client(n_workers=2, threads_per_worker=1, dashboard_address=None)
        print(*client.run(os.getpid).values())
        client.sync(asyncio.sleep, 0)
        futures = client.map(time.sleep, [600] * 4, pure=False)
        futures[0].add_done_callback(lambda future: future.result())
    """)
    pids = [int(pid) for pid in output.stdout.split()]
    assert len(pids) == 2
    wait_until(lambda: not any(map(is_alive, pids)))


def test_an_asynchronous_script_need_not_close_either(run_script):
    output = run_script("""
        import asyncio
        from whimbrel import Client

        async def main():
            client = await Client(n_workers=1, dashboard_address=None, asynchronous=True)
            print(await client.submit(abs, -3))

        asyncio.run(main())
    """)
    assert output.stdout == "3\n"


def test_the_client_imports_nothing_heavy(run_script, cluster):
    source = """
        import sys
        from whimbrel import Client

        with Client(sys.argv[1]) as client:
            assert client.gather(client.map(abs, [-1])) == [1]
        heavy = {"asyncio", "concurrent.futures", "dask", "inspect", "logging", "numpy"}
        print(*heavy.intersection(sys.modules))
    """
    assert run_script(source, cluster.scheduler_address).stdout.split() == []


@pytest.mark.parametrize(
    "call",
    [
        "stuck.result()",
        "stuck.exception()",
        "client.gather([stuck])",
        "whimbrel.wait([stuck])",
        "next(whimbrel.as_completed([stuck]))",
        "client.wait_for_workers(99)",
        "client.scatter(1, workers='nobody', timeout=None)",
        "client.sync(lambda: stuck.result())",
        "mirror.result()",
        "mirror.exception()",
        "next(results)",
        "pool.shutdown()",
        "whimbrel.Client(scheduler_file='absent.json', timeout='1h')",
    ],
)
def test_ctrl_c_interrupts_any_wait(run_script, cluster, call):
    source = f"""
        import asyncio, gc, signal, sys, threading, time
        import whimbrel

        client = whimbrel.Client(sys.argv[1])
        stuck = client.submit(abs, 1, resources={{"absent": 1}}, pure=False)
        pool = client.get_executor(resources={{"absent": 1}}, pure=False)
        mirror, results = pool.submit(abs, 1), pool.map(abs, [1])

        def interrupt():
            main = threading.main_thread().ident
            while not calling or sys._current_frames()[main].f_code.co_name not in waits:
                time.sleep(0.01)
            # A signal may go to any thread, and then wakes no other.
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)

        waits, calling = {{"result", "gather", "run_blocking", "wait"}}, False
        # The client's loop starts now, and imports: Python drops an interrupt that comes as an import ends.
        client.sync(asyncio.sleep, 0)
        # It also drops one that comes as a thread, or other garbage, is freed.
        gc.disable()
        interrupter = threading.Thread(target=interrupt)
        interrupter.start()
        try:
            calling = True
            {call}
        except KeyboardInterrupt:
            print(client.submit(abs, -1).result())
    """
    assert run_script(source, cluster.scheduler_address).stdout == "1\n"


def test_ctrl_c_at_a_terminal_spares_the_local_cluster(start_script):
    script = start_script("""
        import os, time
        from whimbrel import Client

        client = Client(n_workers=1, threads_per_worker=2, dashboard_address=None)
        before = client.run(os.getpid)
        try:
            client.submit(lambda: (print("running", flush=True), time.sleep(600))).result()
        except KeyboardInterrupt:
            print(client.submit(abs, -1).result(), client.run(os.getpid) == before)
    """)
    assert script.stdout.readline() == "running\n"
    os.killpg(script.pid, signal.SIGINT)
    assert (*script.communicate(), script.returncode) == ("1 True\n", "", 0)


def test_a_forked_child_cannot_harm_its_parents_client(run_script):
    output = run_script("""
        import os, sys, warnings
        import whimbrel

        warnings.simplefilter("ignore", DeprecationWarning)
        with whimbrel.Client(n_workers=1, dashboard_address=None) as client:
            kept = client.scatter(bytes(100_000))
            if os.fork() == 0:
                try:
                    client.submit(abs, -1)
                except whimbrel.ClosedClientError as error:
                    print("fork" in str(error))
                with whimbrel.Client(client.scheduler.address) as own:
                    print(own.submit(abs, -2).result())
                del kept
                sys.exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]), client.submit(len, kept).result())
    """)
    assert output.stdout.splitlines() == ["True", "2", "0 100000"]
