"""Jobs across processes: killed clusters, damaged and full disks, scripts run again, and the command line."""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import WHIMBREL, kill_group, small_disk, wait_until

from whimbrel import Client

SIZES = [1, 600, 20_000, 1_200_000]


class Cluster:
    """A scheduler with a state directory, which can be killed with its workers and started again."""

    def __init__(self, daemons, state, **options):
        self.daemons, self.state, self.options = daemons, state, options
        self.start()

    def start(self):
        # The timeout also bounds the wait for a client whose goodbye was not yet durable.
        flags = "--state-dir", self.state, "--worker-timeout", "5s"
        self.scheduler = self.daemons.scheduler(*flags, **self.options)
        self.address = self.scheduler.address

    def add_worker(self):
        self.daemons.worker(self.address, nthreads=2)

    def kill(self):
        for process in self.daemons.processes:
            kill_group(process)

    def run(self, *args, status=0):
        command = [WHIMBREL, *args, "--scheduler-file", self.scheduler.scheduler_file]
        ran = subprocess.run(command, capture_output=True, text=True)
        assert ran.returncode == status, ran.stderr
        return json.loads(ran.stdout) if "--json" in args else ran.stdout + ran.stderr


def make(row):
    folder, number = row
    with open(f"{folder}/ran", "a") as file:
        file.write(f"{number}\n")
    if number == 4:
        raise ValueError("four")
    while number == 5 and not Path(folder, "go").exists():
        time.sleep(0.01)
    return np.random.default_rng().random(SIZES[number % 4])


def test_finished_rows_survive_the_death_of_the_scheduler_and_every_worker(daemons, tmp_path):
    cluster, rows = Cluster(daemons, tmp_path / "state"), [(str(tmp_path), number) for number in range(6)]
    cluster.add_worker()
    with Client(cluster.address) as client:
        job = client.job("sweep", make, rows)
        values = client.gather(job.futures[:4])
        wait_until(lambda: job.info()["failed"] == 1)
    cluster.kill()
    (tmp_path / "ran").write_text("")
    (tmp_path / "go").touch()

    cluster.start()
    with Client(cluster.address) as client:
        job = client.jobs["sweep"]
        frame = job.to_pandas()
        assert list(frame.state) == ["finished"] * 4 + ["failed", "pending"]
        assert (list(frame.arguments), frame.error[4]) == (rows, "ValueError: four")
        assert frame.worker[:5].notna().all() and frame.duration[:5].notna().all()
        np.testing.assert_equal(list(frame.result[:4]), values)
        assert "waits for a worker" in client.why(job.futures[3])

        cluster.add_worker()
        np.testing.assert_equal(client.gather(job.futures[:4]), values)
        assert job.wait()["finished"] == 5
        kill_group(daemons.processes[-1])
        cluster.add_worker()
        assert client.submit(np.sum, job.futures[3]).result() == values[3].sum()
        assert (tmp_path / "ran").read_text() == "5\n"

        job.forget()
        wait_until(lambda: not list((cluster.state / "jobs").iterdir()))


def test_a_local_cluster_carries_on_from_its_state_directory(tmp_path):
    options = {"processes": False, "dashboard_address": None, "scheduler_kwargs": {"state_dir": tmp_path}}
    values = []
    for count in (2, 3):
        with Client(**options) as client:
            values.append(client.gather(client.job("noise", os.urandom, [16] * count).futures))
    assert values[1][:2] == values[0]
    assert len(set(values[1])) == 3


def test_a_damaged_row_is_named_and_hides_no_other(daemons, tmp_path):
    cluster = Cluster(daemons, tmp_path / "state")
    cluster.add_worker()
    with Client(cluster.address) as client:
        job = client.job("texts", str.upper, ["curlew", "godwit"])
        job.wait()
        wait_until(lambda: "is saved with" in cluster.run("why", "texts-0@1"))
        path = cluster.state / "jobs" / "1"
        path.write_bytes(path.read_bytes().replace(b"CURLEW", b"CURFEW"))
        frame = job.to_pandas()
        assert list(frame.result) == [None, "GODWIT"]
        assert f"{path}: it is damaged" in frame.error[0]
        with pytest.raises(Exception, match="damaged"):
            job.futures[0].result()


def test_a_full_disk_fails_only_the_row_that_has_no_room(daemons, tmp_path):
    disk, prefix = small_disk(tmp_path, "2m")
    cluster = Cluster(daemons, disk / "state", prefix=prefix)
    cluster.add_worker()
    with Client(cluster.address) as client:
        client.job("sized", bytes, [10]).wait()
        job = client.job("sized", bytes, [10, 5_000_000])
        assert job.wait()["failed"] == 1
        assert str(disk) in job.errors()[0].error
        assert client.gather(job.retry(fn=lambda size: b"small").futures) == [bytes(10), b"small"]


SCRIPT = """
import dataclasses, enum, random, sys
import helpers, whimbrel
{padding}
class Kind(enum.Enum):
    A = 1

@dataclasses.dataclass(frozen=True)
class Setting:
    names: frozenset
    kind: Kind = Kind.A

SCALE = {scale}

def fit(setting):
    assert isinstance(setting, Setting)
    return SCALE * random.random() + ("x" in {{"x", "y", "z"}})

rows = [Setting(frozenset("abcdefg"[:count])) for count in range(4, 7)]
with whimbrel.Client(sys.argv[1]) as client:
    for name, function in ((sys.argv[2] + "-script", fit), (sys.argv[2] + "-module", helpers.score)):
        try:
            print(client.gather(client.job(name, function, rows).futures))
        except RuntimeError as error:
            print("different function" in str(error))
"""


def test_a_script_that_is_run_again_finds_its_job_unless_its_code_changed(cluster, run_script, tmp_path):
    def run(seed, padding="", scale=1, bonus=1):
        helpers = "import random\ndef score(row):\n    return random.random() + bonus()\n"
        (tmp_path / "helpers.py").write_text(f"{padding}{helpers}def bonus():\n    return {bonus}\n")
        source, env = SCRIPT.format(padding=padding, scale=scale), {"PYTHONHASHSEED": str(seed)}
        return run_script(source, cluster.scheduler_address, tmp_path.name, env=env).stdout.splitlines()

    first = run(1)
    assert [len(json.loads(line)) for line in first] == [3, 3]
    assert run(2, padding="\n# moved\n") == first
    assert run(3, scale=2, bonus=20) == ["True", "True"]


def test_a_worker_that_has_a_module_from_before_an_edit_runs_no_row(run_script):
    source = """
    import importlib, pathlib, sys, whimbrel

    def write(body):
        pathlib.Path("model.py").write_text(f"def fit(row):\\n    return {body}\\n")
        importlib.invalidate_caches()
        return importlib.reload(importlib.import_module("model")).fit

    with whimbrel.Client(n_workers=1, dashboard_address=None) as client:
        job = client.job("edited", write("6 // row"), [0, 2])
        job.wait()
        job.retry(fn=write("6 // max(row, 1)")).wait()
        print(job.errors()[0].error)
        client.restart()
        print(client.gather(job.retry().futures))
    """
    said = run_script(source).stdout
    assert "model.py was edited" in said and "client.restart()" in said and said.endswith("[6, 3]\n")


def test_the_command_line_shows_and_changes_jobs(daemons, tmp_path):
    cluster = Cluster(daemons, tmp_path / "state")
    assert cluster.run("jobs") == "There are no jobs.\n"
    with Client(cluster.address) as client:
        job = client.job("numbers", int, ["1", "\x1b[2Jtwo", "three"])
        assert "waits for a worker" in cluster.run("why", "numbers-0@1", "--json")["why"]
        assert cluster.run("why", "numbers").startswith(
            '0 of the 3 rows of the job "numbers" have finished.\nnumbers-0@1 '
        )
        assert cluster.run("cancel", "numbers") == "cancelled 3 of the 3 rows of numbers\n"
        cluster.add_worker()
        assert cluster.run("retry", "numbers", "--json")["affected"] == 3
        job.wait()

    assert cluster.run("jobs").splitlines() == [
        "JOB      FUNCTION  STATE   ROWS  FINISHED  FAILED  CANCELLED  RUNNING  PENDING",
        "numbers  int       failed  3     1         2       0          0        0",
    ]
    assert [row["state"] for row in cluster.run("jobs", "numbers", "--json")] == [
        "finished",
        "failed",
        "failed",
    ]
    assert "'three'" in cluster.run("jobs", "numbers").splitlines()[3]
    [cause] = cluster.run("errors", "numbers", "--json")
    assert (cause["count"], cause["examples"][1]) == (2, {"key": "numbers-2@1", "arguments": "'three'"})
    assert cluster.run("errors").splitlines()[1].startswith("2      ValueError: invalid literal")
    assert cluster.run("forget", "numbers") == "forgot 3 of the 3 rows of numbers\n"
    assert cluster.run("errors", "numbers", status=1).startswith(
        'error: there is no job named "numbers"\nhint:'
    )
