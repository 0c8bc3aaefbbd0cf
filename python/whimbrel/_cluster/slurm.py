"""``SLURMCluster``: a scheduler in this process, and workers in Slurm jobs."""

from __future__ import annotations

import math
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from whimbrel import _core
from whimbrel._cluster.arguments import refuse, shape
from whimbrel._cluster.base import GroupShape
from whimbrel._cluster.managed import ManagedCluster, flags
from whimbrel._cluster.scheduler import DEFAULT_DASHBOARD, Scheduler
from whimbrel._compat.settings import Settings
from whimbrel._options import Duration, seconds, size_bytes, whole_number
from whimbrel._steps import Steps, run_blocking

if TYPE_CHECKING:
    from whimbrel import Adaptive

_PROGRAM = "from whimbrel._cli import main; main()"
_DEFAULTS = {
    "walltime": "00:30:00",
    "shebang": "#!/usr/bin/env bash",
    "death_timeout": 60,
    "name": "dask-worker",
}
# The names that dask-jobqueue has replaced, and still takes.
_OLD_NAMES = {
    "account": "project",
    "worker_extra_args": "extra",
    "job_extra_directives": "job_extra",
    "job_script_prologue": "env_extra",
    "job_directives_skip": "header_skip",
}
# Slurm kills all that is left of a job when its script ends. With a trap, the shell waits for the worker.
_OUTLAST_SIGTERM = "trap exit TERM"


class SLURMCluster(ManagedCluster):
    """Runs workers in Slurm jobs, with the arguments and the settings of dask-jobqueue's.

    Each job asks for ``cores`` and ``memory``, and splits them among ``processes`` workers. The scheduler
    runs in this process and listens on every interface, or on ``interface``. ``job_script()`` shows what is
    submitted. A worker starts no task whose ``time_request`` would outlast its job, and hands over its
    results before the ``walltime`` ends.
    """

    def __init__(
        self,
        n_workers: int = 0,
        *,
        cores: int | None = None,
        memory: str | int | None = None,
        processes: int | None = None,
        queue: str | None = None,
        account: str | None = None,
        walltime: str | None = None,
        job_cpu: int | None = None,
        job_mem: str | None = None,
        job_name: str | None = None,
        job_extra_directives: Sequence[str] | None = None,
        job_directives_skip: Sequence[str] | None = None,
        job_script_prologue: Sequence[str] | None = None,
        worker_extra_args: Sequence[str] | None = None,
        death_timeout: Duration | None = None,
        local_directory: str | os.PathLike[str] | None = None,
        log_directory: str | os.PathLike[str] | None = None,
        shebang: str | None = None,
        python: str | None = None,
        interface: str | None = None,
        protocol: str | None = None,
        security: Any = None,
        scheduler_options: Mapping[str, Any] | None = None,
        name: str | None = None,
        asynchronous: bool = False,
        silence_logs: str | int | bool = "error",
        config_name: str | None = None,
        nanny: bool = True,
        **others: Any,
    ) -> None:
        renamed = {new: others.pop(old) for new, old in _OLD_NAMES.items() if old in others}
        refuse("SLURMCluster", {**others, "nanny": None if nanny else nanny})
        settings = Settings()

        def configured(name: str) -> Any:
            return settings.get(f"jobqueue.{config_name or 'slurm'}.{name.replace('_', '-')}")

        def setting(name: str, given: Any) -> Any:
            value = renamed.get(name) if given is None else given
            if value is None:
                value = configured(name)
                if not value and name in _OLD_NAMES:
                    value = configured(_OLD_NAMES[name])
            if isinstance(value, str) and name in _OLD_NAMES and name != "account":
                raise TypeError(f"{name} must be a list of strings, not the string {value!r}")
            return _DEFAULTS.get(name) if value is None else value

        cores, memory = setting("cores", cores), setting("memory", memory)
        if cores is None or memory is None:
            raise ValueError('each job needs a size\nhint: write SLURMCluster(cores=8, memory="24GB")')
        cores, memory_bytes = whole_number(cores, "cores", 1), size_bytes(memory, "memory")
        workers = whole_number(
            setting("processes", processes) or shape(cores, True, None, None)[0], "processes", 1
        )
        self._shape = GroupShape(workers, cores, memory_bytes)
        self.name = name or os.urandom(4).hex()
        self.asynchronous = asynchronous
        self._secure(security)
        self._first_jobs = self._groups_for(n_workers)

        self.job_name: str = setting("name", job_name)
        self._log_directory = setting("log_directory", log_directory)
        logs = self._log_directory and os.path.join(self._log_directory, f"{self.job_name}-%J")
        self._log = os.path.abspath(f"{logs}.err" if logs else "slurm-%J.out")
        directives = {
            "-J ": self.job_name,
            "-e ": logs and f"{logs}.err",
            "-o ": logs and f"{logs}.out",
            "-p ": setting("queue", queue),
            "-A ": setting("account", account),
            "-n ": 1,
            "--cpus-per-task=": setting("job_cpu", job_cpu) or cores,
            "--mem=": f"{math.ceil(memory_bytes / 2**20)}M"
            if (asked := setting("job_mem", job_mem)) is None
            else asked,
            "-t ": setting("walltime", walltime),
        }
        skipped = setting("job_directives_skip", job_directives_skip) or ()
        lines = [f"#SBATCH {flag}{_word(value)}" for flag, value in directives.items() if value is not None]
        lines = [line for line in lines if not any(part in line for part in skipped)]
        lines += [f"#SBATCH {line}" for line in setting("job_extra_directives", job_extra_directives) or ()]
        self.job_header = "\n".join(lines)
        prologue = setting("job_script_prologue", job_script_prologue) or ()
        self._opening = [setting("shebang", shebang), "", self.job_header, "", _OUTLAST_SIGTERM, *prologue]

        interface = setting("interface", interface)
        options = {
            "nworkers": workers,
            "nthreads": max(1, cores // workers),
            "memory_limit": memory_bytes // workers,
            "death_timeout": seconds(setting("death_timeout", death_timeout), "death_timeout"),
            "interface": interface,
            **self._tls_options("worker"),
        }
        # As in dask-jobqueue these three are shell text, so that `$TMPDIR` or `srun python` work.
        self._python: str = setting("python", python) or shlex.quote(sys.executable)
        folder = setting("local_directory", local_directory)
        if isinstance(folder, os.PathLike):
            folder = shlex.quote(os.fspath(folder))
        extra = list(map(str, setting("worker_extra_args", worker_extra_args) or ()))
        # A flag may stand only once, and the user's wins.
        taken = {word.partition("=")[0] for word in " ".join(extra).split()}
        own = [*map(shlex.quote, flags(options)), *flags({"local_directory": folder})]
        self._arguments = [*(word for word in own if word.partition("=")[0] not in taken), *extra]

        scheduler = {
            "protocol": protocol,
            "dashboard_address": DEFAULT_DASHBOARD,
            **(setting("scheduler_options", scheduler_options) or {}),
        }
        interface = scheduler.pop("interface", None) or interface
        scheduler.setdefault("host", _core.interface_host(interface) if interface else "0.0.0.0")
        self.scheduler = Scheduler(security=self.security, **scheduler)
        if silence_logs in ("info", "debug") or (isinstance(silence_logs, int) and 1 != silence_logs < 30):
            _core.show_logs(verbose=silence_logs in ("debug", 10))
        if not asynchronous:
            run_blocking(self._starting_steps())

    def _open(self) -> Steps[_core.FleetHandle]:
        if self._log_directory is not None:
            os.makedirs(self._log_directory, exist_ok=True)
        self.scheduler._adopt((yield self.scheduler._launch()))
        try:
            yield from self._connect(self._local_address)
        except BaseException:
            yield self.scheduler._closing()
            raise
        fleet = _core.FleetHandle.slurm(
            self._connection, self.name, self.job_script(), self._shape.cores or 0, self._log
        )
        fleet.resize(_core.Sizing.fixed(self._first_jobs))
        return fleet

    def _closing(self) -> _core.Operation[None] | None:
        closing = super()._closing()
        self.scheduler._closing()
        return closing

    @property
    def scheduler_address(self) -> str:
        return self.scheduler.address

    @property
    def _local_address(self) -> str:
        return self.scheduler._local_address

    def _group_shape(self) -> GroupShape:
        return self._shape

    def job_script(self) -> str:
        """The script that each job runs, but for the ``--name`` at its end. It holds no secret."""
        command = shlex.join(["-c", _PROGRAM, "worker", self.scheduler_address])
        return "\n".join([*self._opening, " ".join([self._python, command, *self._arguments]), ""])

    def scale(
        self, n: int | None = None, jobs: int = 0, memory: str | int | None = None, cores: int | None = None
    ) -> Any:
        """Asks for ``n`` workers, or ``jobs`` jobs, or enough for that ``memory`` and ``cores``.

        It does not wait. Jobs that are still queued are cancelled first. Workers hand over their results
        before they end, and the last job stays while it holds any.
        """
        workers = whole_number(jobs, "jobs", 0) * self._shape.workers if n is None else n
        return self._scale_to(self._groups_for(workers, memory, cores))

    def adapt(
        self, *args: Any, minimum_jobs: int | None = None, maximum_jobs: int | None = None, **kwargs: Any
    ) -> Adaptive:
        """Submits and gives back jobs as the work asks, and replaces those that are near their end.

        The bounds are in jobs, or as for ``LocalCluster.adapt``.
        """
        for name, jobs in (("minimum", minimum_jobs), ("maximum", maximum_jobs)):
            if jobs is not None:
                kwargs[name] = whole_number(jobs, f"{name}_jobs", 0) * self._shape.workers
        return super().adapt(*args, **kwargs)


def _word(value: object) -> str:
    """One argument in an ``#SBATCH`` line, which ``sbatch`` splits at spaces and ends at a ``#``."""
    text = str(value)
    if "\n" in text:
        raise ValueError(f"{text!r} cannot stand in a job's header: it has a line break")
    if not any(char in text for char in " \t#\"'\\"):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
