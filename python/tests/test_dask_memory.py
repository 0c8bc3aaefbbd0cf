"""Large arrays pass through small workers, and memory does not grow from round to round."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from conftest import wait_until

import whimbrel

MB = 10**6

pytestmark = pytest.mark.timeout(600)


def total_spilled_bytes(client):
    """An idle worker sends nothing but its report, each second, so it waits for the next of those."""

    def workers():
        return client.scheduler_info()["workers"].values()

    idle_from = time.time() + 1
    wait_until(lambda: all(worker["last_seen"] > idle_from for worker in workers()))
    return sum(worker["metrics"]["total_spilled_bytes"] for worker in workers())


def test_three_means_over_two_large_arrays_spill_nothing(tmp_path):
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": 400 * MB, "dashboard_address": None}
    with whimbrel.Client(local_directory=str(tmp_path), **options) as client:
        rng = da.random.default_rng(0)
        u, v = (rng.random((300, 1000, 1000), chunks=(1, 1000, 1000)) for _ in "uv")
        assert u.nbytes + v.nbytes == 4800 * MB
        means = da.compute((u * u).mean(), (v * v).mean(), (u * v).mean())
        assert means == pytest.approx((1 / 3, 1 / 3, 1 / 4), rel=1e-3)
        assert total_spilled_bytes(client) == 0


@contextlib.asynccontextmanager
async def cluster_in_this_process():
    async with (
        whimbrel.Scheduler(dashboard_address=None) as scheduler,
        whimbrel.Worker(scheduler.address, nthreads=1),
        whimbrel.Worker(scheduler.address, nthreads=1),
        whimbrel.Client(scheduler.address, asynchronous=True) as client,
    ):
        yield client


def test_a_persisted_array_is_added_to_its_transpose():
    async def main():
        async with cluster_in_this_process() as client:
            x = await client.persist(da.random.default_rng(0).random((10_000, 10_000), chunks=1000))
            both = x + x.T
            half, total, corner, mirror = await client.gather(
                client.compute([x.sum(), both.sum(), both[:5, -5:], both[-5:, :5]])
            )
            assert half == pytest.approx(5e7, rel=1e-3)
            assert total == pytest.approx(2 * half, rel=1e-12)
            np.testing.assert_array_equal(corner, mirror.T)

    asyncio.run(main())


def memory_bytes():
    """This process's own memory, and the shared memory that it holds open."""
    status = dict(
        line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if "kB" in line
    )
    segments = {}
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(descriptor).startswith("/memfd:"):
                segment = descriptor.stat()
                segments[segment.st_ino] = 512 * segment.st_blocks
    return 1024 * int(status["RssAnon"].split()[0]) + sum(segments.values())


def test_memory_stays_flat_while_an_array_is_rechunked_back_and_forth():
    async def main():
        async with cluster_in_this_process() as client:
            rows, columns = ("10 MB", -1), (-1, "10 MB")
            x = await client.persist(da.random.default_rng(0).random((10_000, 10_000), chunks=rows))
            sample = await client.compute(x[::97, ::89])
            # Beside the array there are its tiles and its next form, or the free segments that held them.
            at_start, used = memory_bytes(), []
            for _ in range(10):
                for chunks in (columns, rows):
                    x = await client.persist(x.rechunk(chunks))
                used.append(memory_bytes() - at_start)
            np.testing.assert_array_equal(await client.compute(x[::97, ::89]), sample)
            assert min(used[-3:]) < 3 * x.nbytes
            # Free segments are soon given back. Not one copy has leaked.
            await asyncio.to_thread(wait_until, lambda: memory_bytes() - at_start < x.nbytes / 2)

    asyncio.run(main())
