"""Fits a line by gradient descent on four ranks, each with rows of its own."""

import numpy as np

from whimbrel import Client, Communicator


def fit(comm: Communicator, steps: int) -> list[float]:
    x = np.random.default_rng(comm.rank).normal(size=(1000, 2))
    y = x @ [2.0, -3.0]
    weights = comm.broadcast(np.random.default_rng().normal(size=2))
    for _ in range(steps):
        gradient = x.T @ (x @ weights - y) / len(x)
        weights -= 0.5 * comm.allreduce(gradient) / comm.size
    return [round(float(weight), 3) for weight in weights]


with Client(n_workers=1, threads_per_worker=4, dashboard_address=None) as client:
    for rank, weights in enumerate(client.gang(fit, 50, size=4).result()):
        print(f"rank {rank} found {weights}")
