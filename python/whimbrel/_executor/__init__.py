"""An executor's entry points: as a process of its own, or on threads of this one.

Every executor imports this package as it starts, so it imports little, and the rest on first use.
"""

from __future__ import annotations

import atexit
import io
import os
import sys
import threading

from whimbrel import _core
from whimbrel._executor import streams
from whimbrel._executor.threads import Executor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Main threads with no limit to their stack have this much in the slots.
_LARGEST_STACK_BYTES = 256 << 20


def main() -> None:
    """Serves the worker whose socket is standard input, then ends the process and its children."""
    control, _ = take_over_streams()
    try:
        link = _core.ExecutorLink(control, owns_process=True)
    except EOFError:
        return
    except OSError as error:
        sys.exit(f"error: {error}")

    streams.install(link)
    _prepare_process()

    executor = Executor(link, owns_process=True)
    try:
        # Exit handlers would pull things from under a task that still runs.
        if not executor.serve():
            atexit._run_exitfuncs()
    except BaseException:
        executor.crash()
    _core.exit_executor(0)


def take_over_streams() -> tuple[int, list[Callable[[], None]]]:
    """Moves the socket away from standard input. Returns it, and the functions that flush the output."""
    control = os.dup(0)
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    texts = [stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)]
    for stream in texts:
        stream.reconfigure(line_buffering=True)
    return control, [stream.flush for stream in texts]


def _prepare_process() -> None:
    import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`.
    import resource

    # The main thread runs no task, so it has nobody to raise KeyboardInterrupt to.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    stack_bytes, _ = resource.getrlimit(resource.RLIMIT_STACK)
    threading.stack_size(stack_bytes if 0 < stack_bytes < _LARGEST_STACK_BYTES else _LARGEST_STACK_BYTES)
    _core.make_sleep_interruptible()


def start_threads(control: int) -> None:
    """Serves the worker on the other end of this socket from threads of this process."""
    try:
        link = _core.ExecutorLink(control, owns_process=False)
    except EOFError:
        return
    executor = Executor(link, owns_process=False)

    def serve() -> None:
        from whimbrel._output.diversion import diverting

        with diverting("stdout", 1), diverting("stderr", 2):
            executor.serve()

    executor.start_thread("orders", serve)
