"""The states that Dask gives its servers."""

import enum


class Status(enum.Enum):
    """How a scheduler, worker or cluster stands. Ours are only created, starting, running or closed."""

    undefined = "undefined"
    created = "created"
    init = "init"
    starting = "starting"
    running = "running"
    paused = "paused"
    stopping = "stopping"
    stopped = "stopped"
    closing = "closing"
    closing_gracefully = "closing_gracefully"
    closed = "closed"
    failed = "failed"
    dont_reply = "dont_reply"
