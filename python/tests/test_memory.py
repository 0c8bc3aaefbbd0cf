"""Workers keep within ``memory_limit``: by spilling, by replacing executors, and by failing clearly."""

import errno
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import require, small_disk, wait_until

import whimbrel

MB = 10**6
# It stops growing at ten times the limit, so that a worker that fails to stop it harms nobody.
GROW = "import time; held = [b'x' * 10**7 for _ in range(300)]; time.sleep(60)"

pytestmark = pytest.mark.timeout(600)


def block(number, size_bytes):
    return np.arange(size_bytes // 8, dtype="i8") + number


def is_block(array, number, size_bytes):
    return np.array_equal(array, block(number, size_bytes))


def small_cluster(folder, n_workers=1, memory_limit=300 * MB):
    return whimbrel.Client(
        n_workers=n_workers,
        threads_per_worker=1,
        memory_limit=memory_limit,
        local_directory=str(folder),
        dashboard_address=None,
    )


def spilled_bytes(client):
    workers = client.scheduler_info()["workers"].values()
    return sum(worker["metrics"]["spilled_bytes"]["disk"] for worker in workers)


def shared_memory_bytes(pid):
    """What the kernel has allocated to the segments that the process holds open."""
    segments = {}
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        try:
            if os.readlink(descriptor).startswith("/memfd:"):
                status = descriptor.stat()
                segments[status.st_ino] = 512 * status.st_blocks
        except FileNotFoundError:
            pass
    return sum(segments.values())


@pytest.mark.parametrize("size_bytes", [20 * MB, 200_000], ids=["large", "small"])
def test_a_cluster_holds_four_times_its_limit_and_reads_it_all_back(tmp_path, size_bytes):
    limit_bytes = 2 * 150 * MB
    numbers = range(4 * limit_bytes // size_bytes)
    sizes = [size_bytes] * len(numbers)
    with small_cluster(tmp_path, n_workers=2, memory_limit=limit_bytes // 2) as client:
        others_bytes = shared_memory_bytes(os.getpid())
        blocks = client.map(block, numbers, sizes)
        whimbrel.wait(blocks)
        wait_until(lambda: spilled_bytes(client) >= 3 * limit_bytes)
        assert shared_memory_bytes(os.getpid()) - others_bytes < limit_bytes
        assert [path for path in tmp_path.rglob("*") if path.is_file()] == []

        assert all(client.gather(client.map(is_block, blocks, numbers, sizes)))
        assert is_block(blocks[0].result(), 0, size_bytes)

        del blocks
        wait_until(lambda: spilled_bytes(client) == 0)


def test_tasks_that_leak_keep_running_on_replaced_executors(tmp_path):
    def leak(_):
        sys.__dict__.setdefault("leaked", []).append(b"x" * (40 * MB))
        return os.getpid()

    with small_cluster(tmp_path) as client:
        kept = client.submit(os.urandom, MB)
        before = kept.result()
        pids = client.gather(client.map(leak, range(30)))
        assert max(pids.count(pid) for pid in pids) * 40 * MB < 300 * MB
        assert client.submit(bytes, kept).result() == before


def test_a_task_that_fills_most_of_the_limit_and_frees_it_keeps_its_executor(tmp_path):
    def fill(_):
        return len(b"x" * (230 * MB)) and os.getpid()

    with small_cluster(tmp_path) as client:
        assert len(set(client.gather(client.map(fill, range(4))))) == 1


@pytest.mark.parametrize("in_child", [False, True], ids=["itself", "its child"])
def test_a_task_that_outgrows_the_limit_is_stopped_and_says_memory(tmp_path, in_child):
    def task():
        subprocess.run([sys.executable, "-c", GROW]) if in_child else exec(GROW, {})

    with small_cluster(tmp_path) as client:
        kept = client.submit(os.urandom, MB)
        before = kept.result()
        with pytest.raises(MemoryError, match=r"memory limit of 286\.1 MiB") as raised:
            client.submit(task).result()
        assert re.search(r"using [\d.]+ [MG]iB of memory", str(raised.value))
        assert client.submit(bytes, kept).result() == before


def test_a_task_never_outlives_the_child_that_is_killed_with_it(tmp_path):
    def task():
        child, _grower = subprocess.Popen(["sleep", "60"]), subprocess.Popen([sys.executable, "-c", GROW])
        # The main thread takes the signals, and now hardly runs beside this one.
        core = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, core)
        os.sched_setaffinity(os.getpid(), core)
        os.sched_setscheduler(os.getpid(), os.SCHED_IDLE, os.sched_param(0))
        while child.poll() is None:
            pass
        (tmp_path / "outlived").touch()

    with small_cluster(tmp_path) as client:
        assert isinstance(client.submit(task).exception(), MemoryError)
    assert not (tmp_path / "outlived").exists()


def test_results_are_spilled_out_of_the_way_of_a_growing_executor(tmp_path):
    def hold():
        sys.held = b"x" * (150 * MB)

    with small_cluster(tmp_path) as client:
        blocks = client.map(block, range(14), [10 * MB] * 14)
        whimbrel.wait(blocks)
        client.submit(hold).result()
        wait_until(lambda: spilled_bytes(client) >= 40 * MB)


@pytest.mark.parametrize("size_bytes", [10 * MB, 200_000], ids=["large", "small"])
def test_on_a_full_disk_every_future_ends_and_work_goes_on_once_there_is_room(daemons, tmp_path, size_bytes):
    disk, on_small_disk = small_disk(tmp_path, "500m")

    def fill_disk():
        with open(disk / "filler", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - 20 * MB)

    address = daemons.scheduler().address
    daemons.worker(address, "--memory-limit", "200MB", "--local-directory", disk, prefix=on_small_disk)
    with whimbrel.Client(address) as client:
        client.submit(fill_disk).result()
        count = 400 * MB // size_bytes
        blocks = client.map(block, range(count), [size_bytes] * count)
        whimbrel.wait(blocks)
        failed = [future for future in blocks if future.status == "error"]
        assert count // 3 < len(failed) < count
        for future in failed:
            assert future.exception().errno == errno.ENOSPC
            assert str(disk) in str(future.exception())

        client.submit(os.remove, disk / "filler").result()
        client.retry(failed)
        assert all(client.gather(client.map(is_block, blocks, range(count), [size_bytes] * count)))


def test_more_large_results_than_open_files_are_held_and_read_back(daemons):
    require(shutil.which("prlimit"), "prlimit")
    address = daemons.scheduler().address
    daemons.worker(address, "--memory-limit", "0", prefix=("prlimit", "--nofile=256"))
    numbers, sizes = range(1000), [300_000] * 1000
    with whimbrel.Client(address) as client:
        blocks = client.map(block, numbers, sizes)
        whimbrel.wait(blocks)
        assert all(client.gather(client.map(is_block, blocks, numbers, sizes)))
        assert all(map(is_block, client.gather(blocks), numbers, sizes))
        assert client.submit(lambda blocks: sum(int(b[0]) for b in blocks), blocks).result() == sum(numbers)


def test_a_result_of_over_two_and_a_half_gigabytes_reaches_a_worker_and_the_client(tmp_path):
    size_bytes = 2600 * MB
    expected = np.arange(0, size_bytes // 8, 512)
    with small_cluster(tmp_path, n_workers=2, memory_limit=0) as client:
        maker, reader = client.nthreads()
        large = client.submit(np.arange, size_bytes // 8, workers=[maker])
        sample = client.submit(lambda array: array[::512].copy(), large, workers=[reader])
        np.testing.assert_array_equal(sample.result(), expected)
        np.testing.assert_array_equal(large.result()[::512], expected)
