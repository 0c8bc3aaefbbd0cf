"""Trains GraphSAGE as a gang of two, to find the communities that were planted in a generated graph.

It needs PyTorch. A node's own features say little of its community, and its neighbours' say much.
"""

import tempfile
from typing import Any

import numpy as np
import torch

from whimbrel import Client, graph

NODES = 6000
COMMUNITIES = 6
FEATURES = 16
HIDDEN = 32
FANOUTS = [5, 10]
EPOCHS = 5


def planted_graph(rng: np.random.Generator) -> graph.Graph:
    """Four links in five stay within a community."""
    community = np.arange(NODES) % COMMUNITIES
    one = rng.integers(NODES, size=8 * NODES)
    inside = community[one] + COMMUNITIES * rng.integers(NODES // COMMUNITIES, size=len(one))
    other = np.where(rng.random(len(one)) < 0.8, inside, rng.integers(NODES, size=len(one)))
    x = 0.2 * rng.normal(size=(COMMUNITIES, FEATURES))[community] + rng.normal(size=(NODES, FEATURES))
    data: dict[str, np.ndarray] = {"x": x.astype(np.float32), "label": community}
    return graph.Graph(np.concatenate([one, other]), np.concatenate([other, one]), node_data=data)


class Sage(torch.nn.Module):  # type: ignore[misc]
    """Each layer joins a node's own features with the mean of its sampled neighbours'."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(
            [torch.nn.Linear(2 * FEATURES, HIDDEN), torch.nn.Linear(2 * HIDDEN, COMMUNITIES)]
        )

    def forward(self, blocks: list[graph.Block], x: Any) -> Any:
        for layer, block in zip(self.layers, blocks, strict=True):
            own = x[: len(block.dst_nodes)]
            total = torch.zeros_like(own).index_add(0, block.dst, x[block.src])
            count = torch.bincount(block.dst, minlength=len(own)).clamp(min=1)
            x = layer(torch.cat([own, total / count[:, None]], dim=1))
            x = x if block is blocks[-1] else x.relu()
        return x


def predict(model: Any, batch: graph.Batch) -> tuple[Any, Any]:
    """The scores and the true labels of the batch's seeds."""
    batch = batch.to_torch()
    return model(batch.blocks, batch.node_data["x"]), batch.node_data["label"][: len(batch.seeds)]


def train(comm: Any, served: graph.Served, training: Any, held_out: Any) -> float:
    """Each rank's loaders take its half of the seeds."""
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Sage())
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = graph.Loader(served, training, FANOUTS, batch_size=128, workers=1, seed=0)
    for _ in range(EPOCHS):
        for batch in loader:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(*predict(model, batch)).backward()
            optimiser.step()

    right = 0
    with torch.no_grad():
        for batch in graph.Loader(served, held_out, [-1, -1], batch_size=512, workers=1):
            scores, labels = predict(model, batch)
            right += int((scores.argmax(dim=1) == labels).sum())
    return float(sum(comm.allgather(right)) / len(held_out))


def main() -> None:
    rng = np.random.default_rng(0)
    training, held_out = np.split(rng.permutation(NODES), 2)
    with tempfile.TemporaryDirectory() as folder, Client(n_workers=2, threads_per_worker=1) as client:
        print(graph.partition(planted_graph(rng), folder, parts=2))
        with graph.serve(client, folder) as served:
            accuracy, _ = client.gang(train, served, training, held_out, size=2, framework="torch").result()
    print(f"accuracy {accuracy:.1%} on {len(held_out)} held-out nodes, where chance is {1 / COMMUNITIES:.1%}")


if __name__ == "__main__":
    main()
