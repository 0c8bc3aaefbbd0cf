"""Shuffles and rechunks between hosts that share neither memory nor a folder to write in."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import PATIENCE_S, Daemons, require
from network import hosts

pytestmark = pytest.mark.timeout(600)

WORKERS = 4
# Runs a command with a temporary folder that no other process can see.
APART = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none "$TMPDIR"; cd "$TMPDIR"; exec "$@"', "sh"]


@pytest.fixture(scope="module")
def run_client(tmp_path_factory):
    """Runs source beside the scheduler, with a ``client`` of four workers."""
    require(shutil.which("unshare"), "util-linux")
    folder, private = tmp_path_factory.mktemp("daemons"), tmp_path_factory.mktemp("private")
    names = ["head", *(f"worker{number}" for number in range(WORKERS))]
    with hosts(*names) as (head, *others), contextlib.closing(Daemons(folder)) as daemons:
        scheduler = daemons.scheduler("--host", head.ip, prefix=head.prefix)
        for host in others:
            options = {"prefix": [*host.prefix, *APART], "env": {"TMPDIR": str(private)}}
            daemons.worker(scheduler.address, "--host", host.ip, **options)

        def run(source):
            start = f"import whimbrel; client = whimbrel.Client({scheduler.address!r})"
            script = f"{start}; client.wait_for_workers({WORKERS}, {PATIENCE_S})\nif True:\n{source}"
            command = [*head.prefix, sys.executable, "-c", script]
            return subprocess.run(
                command, cwd=Path(__file__).parent, check=True, stdout=subprocess.PIPE
            ).stdout

        yield run


def test_the_workers_share_no_temporary_folder(run_client):
    run_client("""
        import os, tempfile
        client.run(tempfile.mkdtemp, prefix="mine")
        listings = client.run(lambda: [name for name in os.listdir(tempfile.gettempdir()) if "mine" in name])
        assert [len(names) for names in listings.values()] == [1] * 4
    """)


def test_answers_agree_with_pandas_numpy_and_python(run_client):
    run_client("""
        from shuffle_cases import CASES
        for case in CASES:
            case()
    """)


@pytest.mark.parametrize(
    ("data", "moved"),
    [
        (
            "da.random.default_rng(seed).random((4000, 4000), chunks=(40, -1))",
            "data.rechunk((-1, 40)).max(axis=0)",
        ),
        (
            "dd.from_dask_array(da.random.default_rng(seed).random((1_600_000, 10), chunks=(16_000, -1)))",
            "data.shuffle(0).map_partitions(lambda part: part.max())",
        ),
    ],
    ids=["rechunk", "shuffle"],
)
def test_each_stage_moves_the_data_about_once(run_client, data, moved):
    received = run_client(f"""
        import dask.array as da, dask.dataframe as dd

        def count_received():
            def read():
                return next(int(line.split()[1]) for line in open("/proc/self/net/dev") if "eth0" in line)
            return sum(client.run(read).values())

        for seed in range(4):
            data = client.persist({data})
            whimbrel.wait(data)
            before = count_received()
            {moved}.compute()
            print(count_received() - before)
    """)
    # There are 128 MB and two stages. Fetching whole inputs would take three times the data for each.
    # A worker that falls behind has tasks taken from it, whose inputs then travel too: so the least counts.
    assert 0.5 < min(map(int, received.split())) / 128e6 < 2.5
