"""What all tests share: a secret of their own, a cluster, and processes that end with the test.

Tests take the fixtures by name, and the functions with ``from conftest import wait_until``.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import whimbrel

# Executors import this module too, and must keep the secret of the run that started them.
os.environ["WHIMBREL_SECRET"] = os.environ.setdefault("WHIMBREL_TEST_SECRET", secrets.token_hex(32))
os.environ.pop("WHIMBREL_SCHEDULER", None)

ROOT = Path(__file__).resolve().parents[2]
WHIMBREL = str(Path(sys.executable).with_name("whimbrel"))
PATIENCE_S = 60


def wait_until(condition, timeout=PATIENCE_S):
    """Returns the first true value of ``condition()``."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = condition.__code__
            pytest.fail(f"still false after {timeout} s: {code.co_filename}:{code.co_firstlineno}")
        time.sleep(0.01)
    return value


def require(present, name):
    """Skips the test for want of ``name``."""
    if not present:
        pytest.skip(f"needs {name}")


def small_disk(parent, size):
    """A folder, and the prefix for a command that is to see a disk of that size there."""
    disk = parent / "disk"
    disk.mkdir()
    mount = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    prefix = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(disk))
    require(
        shutil.which("unshare") and subprocess.run([*prefix, "true"]).returncode == 0, "a mount namespace"
    )
    return disk, prefix


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Under CI=true, what would be skipped fails, unless it needs a GPU."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true" and "gpu" not in getattr(report, "keywords", ()):
        report.outcome, report.longrepr = "failed", f"CI skips nothing: {report.longrepr}"
    return report


pytest_make_collect_report = pytest_runtest_makereport


def is_alive(pid):
    """Whether the process runs. One that has ended and is not yet reaped does not."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Daemons:
    """Starts ``whimbrel`` commands, and kills them on ``close``.

    Each is a ``Popen`` whose output is in the file ``.log``. A scheduler also has ``.address``.
    """

    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def start(self, *args, prefix=(), env=None):
        log = self.folder / f"{args[0]}-{len(self.processes)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*prefix, WHIMBREL, *map(str, args)],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env={**os.environ, **(env or {})},
                cwd=self.folder,
                start_new_session=True,
            )
        process.log = log
        self.processes.append(process)
        return process

    def scheduler(self, *args, port=0, **options):
        """Returns once it listens. It has no dashboard unless ``args`` give it an address."""
        file = self.folder / f"scheduler-{len(self.processes)}.json"
        dashboard = () if "--dashboard-address" in args else ("--no-dashboard",)
        process = self.start(
            "scheduler", "--port", port, "--scheduler-file", file, *dashboard, *args, **options
        )
        wait_until(lambda: file.exists() or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()
        process.scheduler_file = file
        process.address = json.loads(file.read_text())["address"]
        return process

    def worker(self, address, *args, nthreads=1, **options):
        """Returns at once: wait for it with ``client.wait_for_workers``."""
        return self.start("worker", address, "--nthreads", nthreads, *args, **options)

    def close(self):
        for process in self.processes:
            kill_group(process)
            print(f"--- {process.log.name}\n{process.log.read_text()[-4000:]}")


def kill_group(process):
    """Kills a session leader that has not been reaped, with its process group."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def daemons(tmp_path):
    with contextlib.closing(Daemons(tmp_path)) as started:
        yield started


@pytest.fixture(scope="session")
def cluster():
    """Two workers of one thread each. A test that kills, scales or restarts starts its own."""
    with whimbrel.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as shared:
        yield shared


@pytest.fixture
def client(cluster):
    """A new client of the shared cluster."""
    with whimbrel.Client(cluster) as connected:
        yield connected


@pytest.fixture
def start_script(tmp_path):
    """Starts Python source as ``script.py`` in ``tmp_path``, with text pipes for all three streams."""
    with contextlib.ExitStack() as stack:

        def start(source, *args, env=None):
            path = tmp_path / "script.py"
            path.write_text(textwrap.dedent(source))
            process = subprocess.Popen(
                [sys.executable, path, *map(str, args)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env={**os.environ, **(env or {})},
                cwd=tmp_path,
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(kill_group, process)
            return process

        yield start


@pytest.fixture
def run_script(start_script):
    """Runs Python source to its end. With ``check``, it must exit 0 with nothing on standard error."""

    def run(source, *args, env=None, check=True):
        process = start_script(source, *args, env=env)
        stdout, stderr = process.communicate(timeout=PATIENCE_S)
        if check:
            assert (process.returncode, stderr) == (0, ""), stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    return run
