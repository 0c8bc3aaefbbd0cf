"""Forwards a logger's records from executors to a client, as events."""

from __future__ import annotations

import logging
import os
import threading
from typing import Any

from whimbrel import _current


class Forwarder(logging.Handler):
    def __init__(self, topic: str, address: str, level: int | str) -> None:
        super().__init__(level)
        self.topic, self._address = topic, address
        self._busy = threading.local()

    def emit(self, record: logging.LogRecord) -> None:
        # Connecting may log. A record that a client has received must not go round again.
        if getattr(self._busy, "now", False) or hasattr(record, "worker"):
            return
        self._busy.now = True
        try:
            text = record.exc_info and logging.Formatter().formatException(record.exc_info)
            fields = {name: _plain(value) for name, value in vars(record).items()}
            fields.update(
                msg=record.getMessage(), args=None, exc_info=None, exc_text=text, worker=self._address
            )
            _current.get_client().log_event(self.topic, fields)
        except Exception:
            self.handleError(record)
        finally:
            self._busy.now = False


def _plain(value: object) -> object:
    return value if isinstance(value, str | int | float | None) else repr(value)


def attach(
    name: str | None, topic: str, level: int | str, client_process: tuple[str, int], dask_worker: Any
) -> None:
    # The records of a worker in the client's own process are there already.
    if client_process != this_process():
        logging.getLogger(name).addHandler(Forwarder(topic, dask_worker.address, level))


def detach(name: str | None, topic: str) -> None:
    logger = logging.getLogger(name)
    for handler in list(logger.handlers):
        if isinstance(handler, Forwarder) and handler.topic == topic:
            logger.removeHandler(handler)


def deliver(event: tuple[float, dict[str, Any]]) -> None:
    record = logging.makeLogRecord(event[1])
    logging.getLogger(record.name if record.name != "root" else None).handle(record)


def this_process() -> tuple[str, int]:
    return os.uname().nodename, os.getpid()
