"""``SLURMCluster``. The large tests start real Slurm, with one node of 8 CPUs: run scripts/large/clusters."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from conftest import kill_group, require, wait_until
from transports import Authority

from whimbrel import Client, Security, SLURMCluster, WorkerStartTimeoutError, command

LOCAL = {"host": "127.0.0.1", "dashboard_address": None}
QUICK = {"interval": "100ms", "wait_count": 5}


def test_the_job_script_has_what_was_asked_for_and_no_secret(tmp_path):
    with SLURMCluster(
        cores=8,
        memory="16GiB",
        processes=2,
        queue="short",
        project="physics",
        job_name="two words",
        job_directives_skip=["-t "],
        job_extra_directives=["--gres=gpu:1"],
        job_script_prologue=["module load python"],
        local_directory="$TMPDIR",
        worker_extra_args=["--lifetime", "55m", "--death-timeout 5"],
        python="srun python",
        scheduler_options=LOCAL,
    ) as cluster:
        assert cluster.job_script().splitlines() == [
            "#!/usr/bin/env bash",
            "",
            '#SBATCH -J "two words"',
            "#SBATCH -p short",
            "#SBATCH -A physics",
            "#SBATCH -n 1",
            "#SBATCH --cpus-per-task=8",
            "#SBATCH --mem=16384M",
            "#SBATCH --gres=gpu:1",
            "",
            "trap exit TERM",
            "module load python",
            f"srun python -c 'from whimbrel._cli import main; main()' worker {cluster.scheduler_address} "
            f"--nworkers=2 --nthreads=4 --memory-limit={8 * 2**30} "
            "--local-directory=$TMPDIR --lifetime 55m --death-timeout 5",
        ]


def test_the_settings_of_dask_jobqueue_apply_by_their_new_and_old_names():
    import dask

    settings = {
        "cores": 2,
        "memory": "1GiB",
        "job-extra-directives": ["--exclusive"],
        "project": "physics",
        "scheduler-options": {**LOCAL, "protocol": "tls"},
    }
    with dask.config.set({"jobqueue.slurm": settings}), SLURMCluster(cores=4) as cluster:
        assert cluster.scheduler_address.startswith("tls://127.0.0.1:")
        assert cluster.job_header.replace("\n#SBATCH", "").endswith(
            "-A physics -n 1 --cpus-per-task=4 --mem=1024M -t 00:30:00 --exclusive"
        )


def test_arguments_that_cannot_be_honoured_are_refused():
    with pytest.raises(ValueError, match="each job needs a size"):
        SLURMCluster(cores=2)
    with pytest.raises(TypeError, match="job_script_prologue must be a list"):
        SLURMCluster(cores=2, memory="1GB", job_script_prologue="module load python")
    with pytest.raises(ValueError, match="line break"):
        SLURMCluster(cores=2, memory="1GB", queue="a\nb")
    with pytest.raises(NotImplementedError, match="'job_cls'"):
        SLURMCluster(cores=2, memory="1GB", job_cls=object)


def test_a_missing_sbatch_is_named(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    with SLURMCluster(1, cores=1, memory="1GB", scheduler_options=LOCAL):
        wait_until(lambda: "cannot run sbatch" in caplog.text)


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def jobs(states="PENDING,RUNNING,COMPLETING"):
    return ask("squeue", "--noheader", "--format=%A", f"--states={states}").split()


@pytest.fixture(scope="module")
def slurm():
    require(os.geteuid() == 0, "root, to start Slurm")
    require(shutil.which("slurmctld"), "slurmctld, slurmd, slurm-client and munge")
    with contextlib.ExitStack() as stack:
        folder, node = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            socket.gethostname().split(".")[0],
        )
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost={node}(127.0.0.1)
            AuthInfo=socket={folder}/munge
            CommunicationParameters=EnableIPv6,NoCtldInAddrAny,NoInAddrAny
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU_Memory
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            SlurmdParameters=config_overrides
            ReturnToService=2
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd.pid
            NodeName={node} NodeAddr=127.0.0.1 CPUs=8 RealMemory=8000
            PartitionName=main Nodes=ALL Default=YES State=UP
        """)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def start(*command):
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            stack.callback(
                kill_group, subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            )

        files = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
        start(
            "munged",
            "--foreground",
            "--force",
            *(f"--{flag}={folder / name}" for flag, name in files.items()),
        )
        wait_until((folder / "munge").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: subprocess.run(["sinfo", "-ho%T"], capture_output=True).stdout == b"idle\n")
        yield


@pytest.fixture
def start(slurm, tmp_path):
    """Makes a cluster and its client. When they have closed, Slurm must have no job left."""
    with contextlib.ExitStack() as stack:

        def start(allowed_failures=0, **options):
            scheduler = {**LOCAL, "allowed_failures": allowed_failures}
            given = {"cores": 1, "memory": "1GiB", "log_directory": tmp_path / "the logs", **options}
            cluster = stack.enter_context(SLURMCluster(scheduler_options=scheduler, **given))
            return cluster, stack.enter_context(Client(cluster))

        yield start
    wait_until(lambda: not jobs())


def wait_for_file(path):
    Path(f"{path}.{os.environ['SLURM_JOB_ID']}").touch()
    while not os.path.exists(path):
        time.sleep(0.05)
    return os.environ["SLURM_JOB_ID"]


@pytest.mark.large
def test_jobs_join_and_scaling_down_cancels_the_queued_and_loses_nothing(start):
    cluster, client = start(cores=4, processes=2, memory="2GiB", protocol="tls")
    cluster.scale(jobs=3)
    cluster.wait_for_workers(4)
    assert len(jobs("PENDING")) == 1
    workers = client.scheduler_info()["workers"].values()
    assert {(worker["nthreads"], worker["memory_limit"]) for worker in workers} == {(2, 2**30)}
    script = ask("scontrol", "write", "batch_script", jobs()[0], "-")
    assert script.startswith(cluster.job_script().strip())
    assert os.environ["WHIMBREL_SECRET"] not in script + ask("scontrol", "show", "job")

    values = client.scatter([bytes([n]) * 100_000 for n in range(8)])
    cluster.scale(0)
    wait_until(lambda: len(jobs()) == 1)
    assert [value[0] for value in client.gather(values)] == list(range(8))
    del values
    wait_until(lambda: not jobs())


@pytest.mark.large
def test_an_adaptive_cluster_submits_jobs_for_a_backlog_and_gives_them_back(start, tmp_path):
    cluster, client = start()
    cluster.adapt(maximum_jobs=3, target_duration="1s", **QUICK)
    futures = [client.submit(wait_for_file, tmp_path / "go", pure=False) for _ in range(9)]
    wait_until(lambda: len(list(tmp_path.glob("go.*"))) == 3)
    assert len(jobs()) == 3
    (tmp_path / "go").touch()
    ran_in = client.gather(futures)
    wait_until(lambda: len(jobs()) == 1)
    assert client.submit(list, futures).result() == ran_in
    del futures
    wait_until(lambda: not jobs())


@pytest.mark.large
@pytest.mark.timeout(300)
def test_work_outlives_the_walltime_with_nothing_lost_or_charged(start, tmp_path):
    cluster, client = start(walltime="00:01:00")
    cluster.adapt(maximum_jobs=1, **QUICK)
    running = client.submit(wait_for_file, tmp_path / "go")
    [first] = wait_until(lambda: list(tmp_path.glob("go.*")))
    value = client.scatter(b"x" * 100_000)
    too_long = client.options(time_request="55s").submit(abs, -1)
    assert "asks for 55 s" in client.why(too_long)

    wait_until(lambda: len(list(tmp_path.glob("go.*"))) == 2, timeout=120)
    (tmp_path / "go").touch()
    assert f"go.{running.result()}" != first.name
    assert client.submit(len, value).result() == 100_000
    assert not too_long.done()
    assert "TIMEOUT" not in ask("scontrol", "show", "job", first.suffix[1:])


WAIT_FOR_FILE = ["sh", "-c", 'touch "$0.$SLURM_JOB_ID"; until [ -e "$0" ]; do sleep 0.05; done', "{}"]


@pytest.mark.large
@pytest.mark.parametrize("task", [wait_for_file, command(WAIT_FOR_FILE)], ids=["function", "command"])
def test_a_job_that_slurm_ends_charges_no_task(start, tmp_path, task):
    cluster, client = start()
    cluster.adapt(maximum_jobs=1, **QUICK)
    running = client.submit(task, tmp_path / "go")
    [first] = wait_until(lambda: list(tmp_path.glob("go.*")))
    ask("scancel", first.suffix[1:])
    wait_until(lambda: len(list(tmp_path.glob("go.*"))) == 2 or running.done())
    (tmp_path / "go").touch()
    running.result()


@pytest.mark.large
def test_a_job_that_slurm_ends_hands_over_its_results(start):
    cluster, client = start()
    cluster.scale(jobs=2)
    cluster.wait_for_workers(2)
    doomed, job = client.run(os.getenv, "SLURM_JOB_ID").popitem()
    values = client.scatter([bytes([n]) * 10_000_000 for n in range(20)], workers=[doomed])
    ask("scancel", job)
    wait_until(lambda: job not in jobs())
    assert client.gather(client.map(len, values)) == [10_000_000] * 20


@pytest.mark.large
def test_jobs_show_the_certificates_of_a_security(start, tmp_path):
    authority, paths = Authority(tmp_path, "ours"), {}
    for role in ("client", "scheduler", "worker"):
        paths[f"tls_{role}_cert"], paths[f"tls_{role}_key"] = authority.sign(role)
    cluster, client = start(n_workers=1, security=Security(tls_ca_file=authority.file, **paths))
    assert client.submit(bytes, 1_000_000).result() == bytes(1_000_000)
    with pytest.raises(ConnectionError, match="wants a certificate"):
        Client(cluster.scheduler_address)


@pytest.mark.large
def test_a_worker_in_a_job_of_ones_own_takes_the_allocation(start, tmp_path):
    cluster, client = start()
    command = cluster.job_script().splitlines()[-1].partition(" --")[0]
    ask(
        "sbatch",
        "--cpus-per-task=1",
        "--mem=900M",
        "--time=90",
        f"--output={tmp_path}/log",
        f"--wrap={command}",
    )
    client.wait_for_workers(1)
    [worker] = client.scheduler_info()["workers"].values()
    assert (worker["nthreads"], worker["memory_limit"]) == (1, 900 * 2**20)
    left = re.search(r"has left is (\d+) s", client.why(client.options(time_request="2h").submit(abs, -1)))
    assert 80 * 60 < int(left[1]) <= 85 * 60


@pytest.mark.large
def test_a_refused_submission_shows_the_message_of_sbatch_and_backs_off(start, caplog):
    cluster, _ = start(queue="nowhere")
    cluster.scale(jobs=3)
    with pytest.raises(WorkerStartTimeoutError, match="Invalid partition name"):
        cluster.wait_for_workers(1, timeout=5)
    assert "Invalid partition name" in caplog.text
    # Three at first, then one after 2 s, and the next 4 s later.
    assert len(cluster._handle.problems()) <= 4


@pytest.mark.large
def test_a_missing_interpreter_is_named(start, caplog):
    cluster, _ = start(python="/no/python")
    cluster.scale(1)
    wait_until(lambda: "/no/python: No such file or directory" in caplog.text)
