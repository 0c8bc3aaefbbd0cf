"""Bringing the records of executors' loggers to the client."""

from __future__ import annotations

import contextlib
from typing import Any

from whimbrel._coordination.client import Coordinating
from whimbrel._steps import Steps

# Closing waits this long for executors to stop forwarding their logs.
_DETACH_PATIENCE_S = 1.0


class Forwarding(Coordinating):
    def forward_logging(self, logger_name: str | None = None, level: int | str = 0) -> Any:
        """Has the logger of that name here handle what it gets in executors, from ``level`` up.

        Each record gains ``worker``, an address. The logger's own level there still applies.
        """
        from whimbrel._compat import logs
        from whimbrel._executor.calls import encode_call

        topic = self._log_topic(logger_name)
        attach = encode_call(logs.attach, [logger_name, topic, level, logs.this_process()], {})
        self.subscribe_topic(topic, logs.deliver)

        def steps() -> Steps[None]:
            errors = yield from self._prepare(
                topic, attach, encode_call(logs.detach, [logger_name, topic], {})
            )
            for error in filter(None, errors.values()):
                raise error

        return self._run(steps())

    def unforward_logging(self, logger_name: str | None = None) -> Any:
        """Ends what ``forward_logging`` began."""
        topic = self._log_topic(logger_name)

        def steps() -> Steps[None]:
            if not (yield from self._unprepare(topic)):
                raise ValueError(f"the logger {logger_name!r} is not being forwarded")
            self.unsubscribe_topic(topic)

        return self._run(steps())

    def _log_topic(self, logger_name: str | None) -> str:
        return f"forwarded-logs-{self._connection.id}-{logger_name or ''}"

    def _closing(self) -> None:
        for topic in [topic for topic in self._handlers if topic.startswith(self._log_topic(None))]:
            with contextlib.suppress(Exception):
                self._coordinator.call("unprepare", topic).answer().wait(_DETACH_PATIENCE_S)
        super()._closing()
