"""Whimbrel: a fast task-scheduler cluster with the API of ``dask.distributed``.

Names are imported on first use, since every executor imports this package and needs few of them.
"""

TYPE_CHECKING = False  # Importing `typing` for this would slow the start of every executor.

if TYPE_CHECKING:
    from whimbrel._actor import Actor as Actor
    from whimbrel._actor import ActorFuture as ActorFuture
    from whimbrel._actor import BaseActorFuture as BaseActorFuture
    from whimbrel._client import Client as Client
    from whimbrel._cluster.adaptive import Adaptive as Adaptive
    from whimbrel._cluster.local import LocalCluster as LocalCluster
    from whimbrel._cluster.processes import SubprocessCluster as SubprocessCluster
    from whimbrel._cluster.scheduler import Scheduler as Scheduler
    from whimbrel._cluster.slurm import SLURMCluster as SLURMCluster
    from whimbrel._cluster.spec import SpecCluster as SpecCluster
    from whimbrel._cluster.ssh import SSHCluster as SSHCluster
    from whimbrel._cluster.status import Status as Status
    from whimbrel._cluster.worker import Nanny as Nanny
    from whimbrel._cluster.worker import Worker as Worker
    from whimbrel._compat.alias import install as install
    from whimbrel._compat.installing import CondaInstall as CondaInstall
    from whimbrel._compat.installing import InstallPlugin as InstallPlugin
    from whimbrel._compat.installing import PipInstall as PipInstall
    from whimbrel._coordination.locks import Lock as Lock
    from whimbrel._coordination.locks import MultiLock as MultiLock
    from whimbrel._coordination.locks import Semaphore as Semaphore
    from whimbrel._coordination.values import Event as Event
    from whimbrel._coordination.values import Queue as Queue
    from whimbrel._coordination.values import Variable as Variable
    from whimbrel._core import Reschedule as Reschedule
    from whimbrel._core import __version__ as __version__
    from whimbrel._core import command as command
    from whimbrel._core import native as native
    from whimbrel._current import default_client as default_client
    from whimbrel._current import get_client as get_client
    from whimbrel._errors import CancelledError as CancelledError
    from whimbrel._errors import ClosedClientError as ClosedClientError
    from whimbrel._errors import CollectiveError as CollectiveError
    from whimbrel._errors import FutureCancelledError as FutureCancelledError
    from whimbrel._errors import FuturesCancelledError as FuturesCancelledError
    from whimbrel._errors import KilledWorker as KilledWorker
    from whimbrel._errors import MemoryLimitError as MemoryLimitError
    from whimbrel._errors import TimeLimitError as TimeLimitError
    from whimbrel._errors import TimeoutError as TimeoutError
    from whimbrel._errors import VersionMismatchWarning as VersionMismatchWarning
    from whimbrel._errors import WorkerStartTimeoutError as WorkerStartTimeoutError
    from whimbrel._executor.nested import local_client as local_client
    from whimbrel._executor.nested import worker_client as worker_client
    from whimbrel._executor.worker import get_worker as get_worker
    from whimbrel._executor.worker import rejoin as rejoin
    from whimbrel._executor.worker import secede as secede
    from whimbrel._future import Future as Future
    from whimbrel._future import futures_of as futures_of
    from whimbrel._gang.communicator import Communicator as Communicator
    from whimbrel._jobs.job import Job as Job
    from whimbrel._loops import sync as sync
    from whimbrel._output.printing import print as print
    from whimbrel._output.printing import warn as warn
    from whimbrel._plugins import Environ as Environ
    from whimbrel._plugins import SchedulerPlugin as SchedulerPlugin
    from whimbrel._plugins import UploadDirectory as UploadDirectory
    from whimbrel._plugins import UploadFile as UploadFile
    from whimbrel._plugins import WorkerPlugin as WorkerPlugin
    from whimbrel._progress import progress as progress
    from whimbrel._rpc import rpc as rpc
    from whimbrel._security import Security as Security
    from whimbrel._waiting import as_completed as as_completed
    from whimbrel._waiting import fire_and_forget as fire_and_forget
    from whimbrel._waiting import wait as wait
    from whimbrel._watch.blocks import get_task_stream as get_task_stream
    from whimbrel._watch.blocks import performance_report as performance_report
    from whimbrel.comm import connect as connect

# The private module that defines each public name.
_MODULES = {
    "Client": "_client",
    "Future": "_future",
    "Job": "_jobs.job",
    "futures_of": "_future",
    "wait": "_waiting",
    "progress": "_progress",
    "as_completed": "_waiting",
    "fire_and_forget": "_waiting",
    "command": "_core",
    "get_task_stream": "_watch.blocks",
    "performance_report": "_watch.blocks",
    "native": "_core",
    "default_client": "_current",
    "get_client": "_current",
    "CancelledError": "_errors",
    "ClosedClientError": "_errors",
    "CollectiveError": "_errors",
    "Communicator": "_gang.communicator",
    "FutureCancelledError": "_errors",
    "FuturesCancelledError": "_errors",
    "KilledWorker": "_errors",
    "MemoryLimitError": "_errors",
    "TimeLimitError": "_errors",
    "VersionMismatchWarning": "_errors",
    "WorkerStartTimeoutError": "_errors",
    "get_worker": "_executor.worker",
    "rejoin": "_executor.worker",
    "secede": "_executor.worker",
    "Lock": "_coordination.locks",
    "MultiLock": "_coordination.locks",
    "Semaphore": "_coordination.locks",
    "Event": "_coordination.values",
    "Queue": "_coordination.values",
    "Variable": "_coordination.values",
    "Actor": "_actor",
    "ActorFuture": "_actor",
    "BaseActorFuture": "_actor",
    "Reschedule": "_core",
    "worker_client": "_executor.nested",
    "local_client": "_executor.nested",
    "Environ": "_plugins",
    "SchedulerPlugin": "_plugins",
    "UploadDirectory": "_plugins",
    "UploadFile": "_plugins",
    "WorkerPlugin": "_plugins",
    "CondaInstall": "_compat.installing",
    "InstallPlugin": "_compat.installing",
    "PipInstall": "_compat.installing",
    "LocalCluster": "_cluster.local",
    "SSHCluster": "_cluster.ssh",
    "SLURMCluster": "_cluster.slurm",
    "SpecCluster": "_cluster.spec",
    "SubprocessCluster": "_cluster.processes",
    "Adaptive": "_cluster.adaptive",
    "Scheduler": "_cluster.scheduler",
    "Worker": "_cluster.worker",
    "Nanny": "_cluster.worker",
    "Security": "_security",
    "connect": "comm",
    "install": "_compat.alias",
    "Status": "_cluster.status",
    "TimeoutError": "_errors",
    "print": "_output.printing",
    "sync": "_loops",
    "rpc": "_rpc",
    "warn": "_output.printing",
    "__version__": "_core",
}

# Those of Dask that raise when used. A type checker does not see them.
_MODULES |= dict.fromkeys(
    ("CompatibleExecutor", "NannyPlugin", "get_task_metadata", "span"), "_compat.unsupported"
)

if not TYPE_CHECKING:
    __all__ = sorted(name for name in _MODULES if not name.startswith("_"))

    def __getattr__(name):
        if name == "comm":
            return __import__("whimbrel.comm", fromlist=["connect"])
        if name not in _MODULES:
            raise AttributeError(f"module 'whimbrel' has no attribute {name!r}")
        module = __import__(f"whimbrel.{_MODULES[name]}", fromlist=[name])
        value = globals()[name] = getattr(module, name)
        return value

    def __dir__():
        return sorted({*globals(), *_MODULES})
