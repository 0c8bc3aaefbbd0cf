"""DGL's side of graph_loader.py, which runs it in DGL's own environment."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dgl
import numpy as np
import torch
from graph_workload import BATCH_SIZE, FANOUTS, PARTS, measure, seeds


def partition(folder: Path) -> None:
    src, dst = torch.from_numpy(np.load(folder / "edges.npy"))
    features = torch.from_numpy(np.load(folder / "x.npy"))
    graph = dgl.graph((src, dst), num_nodes=len(features))
    graph.ndata["x"] = features
    ids, _ = dgl.distributed.partition_graph(graph, "g", PARTS, str(folder / "dgl"), return_mapping=True)
    np.save(folder / "dgl-ids.npy", ids.numpy())


class Collator:
    """Samples, and fetches the features too, so that both happen in the loader's workers."""

    def __init__(self, graph: Any, sampler: Any) -> None:
        self.graph, self.sampler = graph, sampler

    def __call__(self, nodes: list[int]) -> tuple[Any, Any, Any]:
        inputs, _, blocks = self.sampler.sample_blocks(self.graph, torch.tensor(nodes))
        return inputs, self.graph.ndata["x"][inputs], blocks


def load(folder: Path, addresses: str, count: int) -> None:
    dgl.distributed.initialize(addresses)
    graph = dgl.distributed.DistGraph("g", part_config=str(folder / "dgl/g.json"))
    # DGL numbers the nodes anew.
    ids = np.load(folder / "dgl-ids.npy")
    nodes = torch.from_numpy(np.argsort(ids)[seeds(len(ids), count)])
    sampler = dgl.dataloading.NeighborSampler(FANOUTS, replace=True)
    options = {"batch_size": BATCH_SIZE, "shuffle": False}

    def described(batches: Any) -> Iterator[tuple[Any, Any, int]]:
        for inputs, features, blocks in batches:
            yield ids[inputs.numpy()], features.numpy(), sum(block.num_edges() for block in blocks)

    usual = dgl.dataloading.DistNodeDataLoader(graph, nodes, sampler, **options)
    fetching = ((inputs, graph.ndata["x"][inputs], blocks) for inputs, _, blocks in usual)
    measure("DGL, features fetched by the trainer", described(fetching), count)
    own = dgl.distributed.DistDataLoader(nodes, collate_fn=Collator(graph, sampler), **options)
    measure("DGL, features fetched by the loader's workers", described(own), count)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["partition", folder]:
            partition(Path(folder))
        case ["serve", addresses]:
            dgl.distributed.initialize(addresses)
        case ["load", folder, addresses, count]:
            load(Path(folder), addresses, int(count))
