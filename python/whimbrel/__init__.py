"""Whimbrel: a fast task-scheduler cluster with the API of ``dask.distributed``.

Names are imported on first use, since every executor imports this package and needs few of them.
"""

TYPE_CHECKING = False  # Importing `typing` for this would slow the start of every executor.

if TYPE_CHECKING:
    from whimbrel._cluster.local import LocalCluster as LocalCluster
    from whimbrel._cluster.scheduler import Scheduler as Scheduler
    from whimbrel._cluster.worker import Worker as Worker
    from whimbrel._core import __version__ as __version__

# The private module that defines each public name.
_MODULES = {
    "LocalCluster": "_cluster.local",
    "Scheduler": "_cluster.scheduler",
    "Worker": "_cluster.worker",
    "__version__": "_core",
}

if not TYPE_CHECKING:
    __all__ = sorted(name for name in _MODULES if not name.startswith("_"))

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'whimbrel' has no attribute {name!r}")
        module = __import__(f"whimbrel.{_MODULES[name]}", fromlist=[name])
        value = globals()[name] = getattr(module, name)
        return value

    def __dir__():
        return sorted({*globals(), *_MODULES})
