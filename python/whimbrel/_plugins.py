"""The base classes of plugins, and the plugins that come with Whimbrel."""

from __future__ import annotations

import io
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any


class WorkerPlugin:
    """Code that runs in each worker's executor, present or to come, before its next task.

    Subclass it, and pass an instance to ``Client.register_plugin``. Either method may be async. With
    ``idempotent``, registering a name that is taken does nothing; otherwise it replaces that plugin.
    A plugin that defines ``transition`` is refused: tasks change state in Rust, outside the executor.
    """

    idempotent: bool = False

    def setup(self, worker: Any) -> Awaitable[None] | None:
        """Runs once in each executor."""
        return None

    def teardown(self, worker: Any) -> Awaitable[None] | None:
        """Runs when the plugin is removed or replaced, and when the worker closes."""
        return None


class SchedulerPlugin:
    """Code that runs in an executor on the scheduler's host. Any method may be async.

    It sees the scheduler from outside, so it cannot take part in scheduling: a plugin that defines
    one of Dask's other hooks, such as ``transition``, is refused.
    """

    idempotent: bool = False

    def start(self, scheduler: Any) -> Awaitable[None] | None:
        """Runs when the plugin is registered."""
        return None

    def add_worker(self, scheduler: Any, worker: str) -> Awaitable[None] | None:
        """Runs soon after a worker has joined."""
        return None

    def remove_worker(
        self, scheduler: Any, worker: str, *, stimulus_id: str, **kwargs: Any
    ) -> Awaitable[None] | None:
        """Runs soon after a worker has left."""
        return None

    def before_close(self) -> Awaitable[None] | None:
        """Runs once the scheduler has ended, before any plugin's ``close``."""
        return None

    def close(self) -> Awaitable[None] | None:
        """Runs last."""
        return None


# Dask's hooks for what happens in Rust, where no plugin runs.
_UNSEEN_HOOKS: dict[type, tuple[str, ...]] = {
    WorkerPlugin: ("transition",),
    SchedulerPlugin: (
        *("transition", "update_graph", "restart", "add_client", "remove_client", "log_event"),
        "valid_workers_downscaling",
    ),
}


def name_of(plugin: object) -> str:
    return getattr(plugin, "name", None) or f"{type(plugin).__name__}-{os.urandom(16).hex()}"


def check(plugin: object, base: type) -> None:
    """Raises unless it is a plugin of that kind, all of whose hooks can be called."""
    if isinstance(plugin, type):
        raise TypeError(f"a plugin is an instance\nhint: write {plugin.__name__}()")
    if not isinstance(plugin, base):
        raise TypeError(
            f"a plugin inherits from WorkerPlugin or SchedulerPlugin, and {plugin!r} is no {base.__name__}"
        )
    if found := overrides(plugin, base, _UNSEEN_HOOKS[base]):
        raise NotImplementedError(
            f"{base.__name__}.{found[0]} is not supported: that happens in Rust, where no plugin runs\n"
            f"hint: remove {', '.join(found)} from {type(plugin).__name__}"
        )


def overrides(plugin: object, base: type, hooks: Iterable[str]) -> list[str]:
    """Those of ``hooks`` that the plugin has, and not from ``base``."""
    return [hook for hook in hooks if getattr(type(plugin), hook, None) is not getattr(base, hook, None)]


class SetupCallback(WorkerPlugin):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def setup(self, worker: Any) -> Any:
        from whimbrel._executor.calls import has_parameter

        wants_worker = has_parameter(self._function, "dask_worker")
        return self._function(dask_worker=worker) if wants_worker else self._function()


class Environ(WorkerPlugin):
    """Sets environment variables in every executor, before its next task. None is restarted for it."""

    def __init__(self, environ: Mapping[str, object] | None = None) -> None:
        self.environ = {name: str(value) for name, value in (environ or {}).items()}

    def setup(self, worker: Any) -> None:
        os.environ.update(self.environ)


class UploadFile(WorkerPlugin):
    """Puts a file in each worker's ``local_directory``, and with ``load`` imports it if it is code."""

    def __init__(self, filepath: str | os.PathLike[str], load: bool = True) -> None:
        self.filename = os.path.basename(filepath)
        self.name = f"upload-file-{self.filename}"
        self.load = load
        with open(filepath, "rb") as file:
            self.data = file.read()

    def setup(self, worker: Any) -> None:
        from whimbrel._executor.uploads import store_file

        store_file(worker.local_directory, self.filename, self.data, self.load)


class UploadDirectory(WorkerPlugin):
    """Copies a directory into each worker's ``local_directory``, from where it can be imported.

    With ``update_path``, so can what is in it. Files that ``skip`` picks are left out, as are those
    below a folder named in ``skip_words``. ``mode`` is "workers", "scheduler" or "all". The modules of
    an earlier copy are always dropped, so ``restart_workers`` is met without a restart.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        restart_workers: bool = False,
        update_path: bool = False,
        skip_words: Iterable[str] = (".git", ".github", ".pytest_cache", "tests", "docs"),
        skip: Iterable[Callable[[str], bool]] = (lambda file: file.endswith(".pyc"),),
        mode: str = "workers",
    ) -> None:
        import zipfile

        if mode not in ("workers", "scheduler", "all"):
            raise ValueError(f"mode={mode!r} must be 'workers', 'scheduler' or 'all'")
        if not os.path.isdir(root := os.path.abspath(os.path.expanduser(path))):
            raise NotADirectoryError(f"{root} is not a directory")
        parent, self.path = os.path.split(root)
        self.name = f"upload-directory-{self.path}"
        self.restart_workers, self.update_path, self.mode = restart_workers, update_path, mode
        words, tests, archive = set(skip_words), list(skip), io.BytesIO()
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as members:
            for folder, folders, files in os.walk(root):
                folders[:] = set(folders) - words
                for file in (os.path.join(folder, name) for name in set(files) - words):
                    if not any(test(file) for test in tests):
                        members.write(file, os.path.relpath(file, parent))
        self.data = archive.getvalue()

    def setup(self, worker: Any) -> None:
        from whimbrel._executor.uploads import store_directory

        store_directory(worker.local_directory, self.path, self.data, self.update_path)


def upload_to_scheduler(upload: UploadFile | UploadDirectory, dask_scheduler: Any) -> None:
    upload.setup(dask_scheduler)
