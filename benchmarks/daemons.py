"""A scheduler and workers as separate processes on loopback, and what /proc says of them."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path


class Daemons:
    """Started with `program scheduler` and `program worker`, whose flags Whimbrel and Dask share."""

    def __init__(self, program: str, folder: Path, flags: list[str]) -> None:
        self._program = str(Path(sys.executable).with_name(program))
        self._flags = flags
        self.file = folder / "scheduler.json"
        self.workers: list[subprocess.Popen[bytes]] = []
        self.scheduler = self.start_scheduler(port=0)
        while not self.file.exists():
            if self.scheduler.poll() is not None:
                raise RuntimeError(f"{program} scheduler ended with code {self.scheduler.returncode}")
            time.sleep(0.01)

    def start_scheduler(self, port: int) -> subprocess.Popen[bytes]:
        return self._start(
            "scheduler", "--port", str(port), "--dashboard-address", "127.0.0.1:0", *self._flags
        )

    def add_worker(self, *flags: str) -> None:
        self.workers.append(self._start("worker", "--nthreads", "1", *flags))

    def _start(self, *arguments: str) -> subprocess.Popen[bytes]:
        command = [self._program, *arguments, "--host", "127.0.0.1", "--scheduler-file", str(self.file)]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def daemons(program: str = "whimbrel", *, workers: int = 2, journal: bool = False) -> Iterator[Daemons]:
    with tempfile.TemporaryDirectory() as folder:
        cluster = Daemons(program, Path(folder), ["--state-dir", f"{folder}/state"] if journal else [])
        try:
            for _ in range(workers):
                cluster.add_worker()
            yield cluster
        finally:
            for process in [*cluster.workers, cluster.scheduler]:
                process.kill()
                process.wait()


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def descriptors(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))
