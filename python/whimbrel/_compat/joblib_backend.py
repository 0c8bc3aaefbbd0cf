"""joblib's ``dask`` backend, with the same arguments. joblib's own reaches inside ``distributed``."""

from __future__ import annotations

import contextlib
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from joblib import parallel_config
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

import whimbrel
from whimbrel import _current
from whimbrel._codec.functions import funcname
from whimbrel._codec.sizes import estimate_size
from whimbrel._slots import without_slot

# An argument of this size is sent once for each `Parallel` call, and not once for each batch.
_SHARED_BYTES = 100_000

_Call = tuple[Callable[..., Any], list[Any], dict[str, Any]]


def run_batch(calls: list[_Call]) -> list[Any]:
    with parallel_config(backend=Backend()):
        return [function(*args, **kwargs) for function, args, kwargs in calls]


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    MIN_IDEAL_BATCH_DURATION = 0.05
    MAX_IDEAL_BATCH_DURATION = 1.0
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(
        self,
        scheduler_host: str | None = None,
        scatter: list[Any] | tuple[Any, ...] | None = None,
        client: whimbrel.Client | None = None,
        loop: Any = None,
        wait_for_workers_timeout: float | None = 10,
        nesting_level: int | None = None,
        **submit_kwargs: Any,
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        if not isinstance(scatter, list | tuple | None):
            raise TypeError(f"scatter must be a list/tuple, got `{type(scatter).__name__}`")
        if client is None and scheduler_host:
            client = whimbrel.Client(scheduler_host, loop=loop, set_as_default=False)
            weakref.finalize(self, client.close)
        elif client is None and not _current._running_worker():
            client = whimbrel.default_client()
        self._client = client
        self._patience_s = wait_for_workers_timeout
        self._submit_kwargs = {"pure": False, **submit_kwargs}
        self._lock = threading.Lock()
        self._running: set[whimbrel.Future[Any]] = set()
        # Futures by the id of their value. `_scatter` keeps its values, and so their ids.
        self._scatter = list(scatter or ())
        futures = self.client.scatter(self._scatter, broadcast=True, hash=False) if self._scatter else []
        self._scattered = dict(zip(map(id, self._scatter), futures, strict=True))
        self._shared: dict[int, tuple[weakref.ref[Any], whimbrel.Future[Any]]] = {}

    @property
    def client(self) -> whimbrel.Client:
        """Inside a task, it connects only if the task makes a ``Parallel`` call of its own."""
        return self._client or whimbrel.get_client()

    def configure(self, n_jobs: int = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        return self.effective_n_jobs(n_jobs)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if self._patience_s:
            self.client.wait_for_workers(1, self._patience_s)
        return int(sum(self.client.nthreads().values()))

    def get_nested_backend(self) -> tuple[Backend, int]:
        return Backend(client=self._client), -1

    def submit(self, func: Any, callback: Callable[[Any], object] | None = None) -> whimbrel.Future[Any]:
        calls = [
            (function, list(map(self._share, args)), {name: self._share(arg) for name, arg in kwargs.items()})
            for function, args, kwargs in func.items
        ]
        options: dict[str, Any] = {
            "key": f"{funcname(calls[0][0])}-{uuid.uuid4().hex}",
            **self._submit_kwargs,
        }
        future = self.client.submit(run_batch, calls, **options)
        with self._lock:
            self._running.add(future)

        def finish(_: object) -> None:
            with self._lock:
                is_wanted = future in self._running
                self._running.discard(future)
            if is_wanted and callback is not None:
                callback(future)

        future.add_done_callback(finish)
        return future

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, out: whimbrel.Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        with self._lock:
            running, self._running = list(self._running), set()
        self.client.cancel(running)

    def stop_call(self) -> None:
        self._shared.clear()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def retrieval_context(self) -> contextlib.AbstractContextManager[None]:
        return without_slot()

    def __reduce__(self) -> tuple[Any, ...]:
        return Backend, ()

    def _share(self, value: Any) -> Any:
        """The future that stands for a large value, or else the value."""
        key, shared = id(value), self._shared
        if key in self._scattered:
            return self._scattered[key]
        if (found := shared.get(key)) is not None and found[0]() is value:
            return found[1]
        if not type(value).__weakrefoffset__ or estimate_size(value) < _SHARED_BYTES:
            return value
        [future] = self.client.scatter([value], hash=False)
        shared[key] = weakref.ref(value, lambda _: shared.pop(key, None)), future
        return future
