"""Finding jobs, and the causes of failures."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from whimbrel import _core
from whimbrel._client.base import Base
from whimbrel._future import futures_of

if TYPE_CHECKING:
    from whimbrel._jobs.job import Jobs


class Reviewing(Base):
    @property
    def jobs(self) -> Jobs:
        """The cluster's jobs by name, whoever started them."""
        from whimbrel._jobs.job import Jobs

        return Jobs(self._connection.client)

    def errors(self, futures: Any = None) -> Any:
        """Why tasks have failed so far: a list with one entry for each cause, the most frequent first.

        ``futures`` are futures, a job or a job's name. With none, it covers every task of the cluster.

        >>> futures = client.map(int, ["1", "one", "two"])
        >>> _ = wait(futures)
        >>> [(cause.count, cause.arguments) for cause in client.errors(futures)]
        [(2, ["'one'", "'two'"])]
        """
        from whimbrel._jobs.causes import causes
        from whimbrel._jobs.job import Job

        if isinstance(futures, str):
            futures = self.jobs[futures]
        if isinstance(futures, Job):
            return futures.errors()
        found = (
            None
            if futures is None
            else futures_of(list(futures) if hasattr(futures, "__next__") else futures)
        )
        return self._run(causes(_core.find_causes(self._connection, found)))
