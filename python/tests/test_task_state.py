"""What a task finds when it starts: its arguments, its modules, its script's state and its environment."""

import asyncio
import collections
import os
import random
import threading

import numpy as np
import pytest

from whimbrel import Client, as_completed


def test_equal_large_arguments_are_distinct_objects(client):
    def others(x, y, *, z):
        x += 1
        y += 2
        return x[0], y[0], z[0]

    def zeros():
        return np.zeros(10_000)

    assert client.submit(others, zeros(), zeros(), z=zeros()).result() == (1, 2, 0)
    futures = client.map(others, [zeros(), zeros()], [zeros(), zeros()], z=zeros(), pure=False)
    assert client.gather(futures) == [(1, 2, 0)] * 2


def test_map_reads_each_row_of_a_sized_iterable_that_refills_a_buffer(client):
    class Rows(list):
        def __iter__(self):
            buffer = np.zeros(10_000)
            for row in super().__iter__():
                buffer[:] = row
                yield buffer

    assert client.gather(client.map(np.max, Rows([1, 2, 3]))) == [1, 2, 3]


@pytest.mark.parametrize("draw", [random.random, random.gauss, np.random.rand])
def test_tasks_draw_anew_from_a_global_generator(client, draw):
    assert len(set(client.gather([client.submit(draw, pure=False) for _ in range(6)]))) == 6


def test_a_seeded_generator_keeps_its_state(client):
    assert client.submit(random.Random(1).random).result() == random.Random(1).random()


def test_a_script_sees_its_own_modules_classes_and_caches(run_script, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "colorsys.py").write_text("def whose(): return 'mine'")
    (tmp_path / "lib" / "things.py").write_text("class Thing: pass")
    run_script("""
        import functools, multiprocessing, sys
        from concurrent.futures import ProcessPoolExecutor
        from whimbrel import Client, wait

        SCALE = 1

        class Scaled:
            def scale(self):
                return SCALE

        class Lazy:
            @functools.cached_property
            def answer(self):
                return [42]

        @functools.lru_cache(maxsize=50)
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        def make(n):
            return fib(n), Lazy()

        def in_children(method):
            context = multiprocessing.get_context(method)
            with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
                [(number, lazy)] = pool.map(make, [10])
                return number, type(lazy) is Lazy, executor.submit(fib, 11).result()

        with Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
            old = client.submit(Scaled)
            wait(old)
            SCALE = 7
            assert client.submit(lambda _: Scaled().scale(), old).result() == 7

            sys.path[:0] = ["lib", "absent"]
            import colorsys, things
            thing = client.scatter(things.Thing())
            assert client.submit(lambda thing: type(thing).__name__, thing).result() == "Thing"
            assert client.submit(colorsys.whose).result() == "mine"

            assert client.submit(fib, 80).result() == fib(80)
            assert client.submit(lambda: fib.cache_info()[2:]).result() == (50, 0)
            assert client.submit(lambda lazy: lazy.answer is lazy.answer, Lazy()).result()
            for method in "fork", "spawn":
                assert client.submit(in_children, method).result() == (55, True, 89)
    """)


def test_the_folders_of_a_client_on_another_host_go_last(run_script, tmp_path):
    (tmp_path / "lib").mkdir()
    run_script("""
        import os, sys
        from whimbrel._codec.functions import extend_path

        lib = os.path.abspath("lib")
        extend_path("\\0".join([lib, os.path.abspath("absent"), os.path.dirname(os.__file__), ""]).encode())
        assert sys.path[-1] == lib
    """)


def test_gather_skips_results_that_will_not_pickle_or_load(client):
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    good = client.map(abs, [-1, -2, -3])
    futures = [good[0], client.submit(threading.Lock), good[1], client.submit(Unloadable), good[2]]
    assert client.gather(futures, errors="skip") == [1, 2, 3]


def test_gather_looks_into_views_deques_and_subclasses(client):
    class Row(list):
        pass

    one = client.submit(abs, -1)
    named = {"a": one}
    assert client.gather(named.values()) == [1]
    assert client.gather({**named, "b": client.submit(int, "x")}.values(), errors="skip") == [1]
    gathered = client.gather([named.items(), collections.deque([one]), Row([one])])
    assert gathered == [[("a", 1)], collections.deque([1]), [1]]


def test_as_completed_refuses_a_loop_that_is_not_running(client):
    async def collect(loop):
        futures = as_completed([future], loop=loop or asyncio.get_running_loop())
        return [ended async for ended in futures]

    future = client.submit(abs, -1)
    assert asyncio.run(collect(None)) == [future]
    with pytest.raises(ValueError, match="not the running loop"):
        asyncio.run(collect(client.loop))
    with pytest.raises(ValueError, match="not the running loop"):
        next(as_completed([future], loop=client.loop))


@pytest.mark.parametrize(
    ("given", "expected"),
    [({"MKL_NUM_THREADS": "3"}, ["1", "1", "3", "1"]), ({"OMP_NUM_THREADS": "2"}, ["2", None, None, None])],
)
def test_numerical_libraries_get_one_thread_unless_told_otherwise(daemons, monkeypatch, given, expected):
    names = [f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "BLIS")]
    for name in names:
        monkeypatch.delenv(name, raising=False)
    address = daemons.scheduler().address
    daemons.worker(address, env=given)
    with Client(address) as client:
        assert client.gather(client.map(os.getenv, names)) == expected
