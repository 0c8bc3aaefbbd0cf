"""``Client``, put together from one mixin for each job."""

from whimbrel._client.collections import Collections
from whimbrel._client.data import Data
from whimbrel._client.extending import Extending
from whimbrel._client.forwarding import Forwarding
from whimbrel._client.jobs import Reviewing
from whimbrel._client.lifecycle import Lifecycle
from whimbrel._client.observing import Observing
from whimbrel._client.queries import Queries
from whimbrel._client.tasks import Submitting, Tasks
from whimbrel._client.workers import Workers
from whimbrel._compat.unsupported import UnsupportedClient
from whimbrel._coordination.client import Coordinating
from whimbrel._output.client import Inspecting
from whimbrel._watch.client import Watching


class Client(
    Collections,
    Submitting,
    Tasks,
    Reviewing,
    Data,
    Observing,
    Inspecting,
    Extending,
    Workers,
    Watching,
    Queries,
    Forwarding,
    Lifecycle,
    Coordinating,
    UnsupportedClient,  # type: ignore[misc]
):
    """Submits tasks to a cluster, and gathers their results.

    ``address`` is a scheduler's address, or a cluster object. With neither it nor ``scheduler_file``,
    the client starts a ``LocalCluster``, to which it passes ``kwargs``, and closes it with itself.
    ``timeout`` is how long to try to connect: 30 seconds by default.

    With ``asynchronous=True``, await the client to start it, and await what its methods return
    (apart from ``submit`` and ``map``, which never wait for tasks).

    >>> with Client(n_workers=2) as client:
    ...     parts = client.map(abs, [-1, -2, -3])
    ...     client.submit(sum, parts).result()
    6
    """
