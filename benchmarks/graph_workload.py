"""The graph and the timing that Whimbrel's loader and DGL's share. It needs only NumPy."""

import itertools
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

PARTS = 3
FEATURES = 64
BATCH_SIZE = 1024
FANOUTS = [5, 10]
WARM_UP_BATCHES = 20
DEGREE_EXPONENT = 2.5


def generate(folder: Path, nodes: int) -> None:
    """Writes 20 edges a node, as pairs taken both ways, whose ends are drawn by power-law weights."""
    rng = np.random.default_rng(0)
    weights = rng.permutation(np.arange(1, nodes + 1) ** (-1 / (DEGREE_EXPONENT - 1)))
    ends = rng.choice(nodes, size=(2, 10 * nodes), p=weights / weights.sum())
    features = rng.random((nodes, FEATURES), dtype=np.float32)
    features[:, 0] = np.arange(nodes)
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "x.npy", features)
    np.save(folder / "edges.npy", np.concatenate([ends, ends[::-1]], axis=1))


def measure(name: str, batches: Iterable[tuple[Any, Any, int]], count: int) -> None:
    """Prints the rate as JSON. A batch is its input nodes' ids, their features, and its number of edges.

    The time runs to the end of the epoch, so that nothing is sampled ahead in vain.
    """
    remaining = iter(batches)
    for ids, features, _ in itertools.islice(remaining, WARM_UP_BATCHES):
        assert features.shape == (len(ids), FEATURES) and np.array_equal(features[:, 0], ids)
    start = time.perf_counter()
    sizes = [(len(features), edges) for _, features, edges in remaining]
    seconds = time.perf_counter() - start
    assert len(sizes) == count, f"{len(sizes)} batches, not {count}"
    nodes, edges = np.mean(sizes, axis=0)
    print(json.dumps({"name": name, "rate": count / seconds, "nodes": nodes, "edges": edges}), flush=True)


def seeds(nodes: int, count: int) -> Any:
    """Enough for the warm-up and ``count`` batches."""
    wanted = (WARM_UP_BATCHES + count) * BATCH_SIZE
    return np.resize(np.random.default_rng(1).permutation(nodes), wanted)
