"""Graphs for the tests, whose data tells which node or edge each row belongs to."""

import numpy as np

from whimbrel import graph


def features(ids):
    return np.stack([ids % 1000, ids // 1000 % 1000, -(ids % 7)], axis=1).astype(np.float32)


def make_graph(sparse=False, nodes=300, edges=2400):
    """Three communities, with self-loops, repeated edges, and three nodes that have no edges."""
    rng = np.random.default_rng(0)
    src = rng.integers(0, nodes - 3, edges)
    near = src % 3 + 3 * rng.integers(0, nodes // 3 - 1, edges)
    dst = np.where(rng.random(edges) < 0.95, near, rng.integers(0, nodes - 3, edges))
    src[:3], dst[:3] = [5, 8, 8], [5, 11, 11]
    ids = rng.permutation(nodes) * 10**10 - 77 if sparse else np.arange(nodes)
    made = graph.Graph(
        ids[src],
        ids[dst],
        node_data={"x": features(ids), "id": ids},
        edge_data={"half": np.arange(edges) / 2},
        nodes=ids if sparse else None,
    )
    return made, ids


def check_batch(batch, made, fanouts, replace):
    """Every edge exists, each node drew as many as it should, and all data matches."""
    inputs = batch.blocks[0].src_nodes
    assert np.array_equal(batch.node_data["id"], inputs)
    assert np.array_equal(batch.node_data["x"], features(inputs))
    assert np.array_equal(batch.blocks[-1].dst_nodes, batch.seeds)
    assert len(set(inputs)) == len(inputs) - len(batch.seeds) + len(set(batch.seeds))
    for block, later in zip(batch.blocks, batch.blocks[1:], strict=False):
        assert np.array_equal(block.dst_nodes, later.src_nodes)
    for block, fanout in zip(batch.blocks, fanouts, strict=True):
        assert np.array_equal(block.src_nodes[: len(block.dst_nodes)], block.dst_nodes)
        assert np.array_equal(block.src_nodes[block.src], made.src[block.edge_ids])
        assert np.array_equal(block.dst_nodes[block.dst], made.dst[block.edge_ids])
        assert np.array_equal(block.edge_data["half"], block.edge_ids / 2)
        assert set(range(len(block.dst_nodes), len(block.src_nodes))) <= set(block.src)
        degrees = (block.dst_nodes[:, None] == made.dst).sum(axis=1)
        if replace and fanout != -1:
            expected = fanout * (degrees > 0)
        else:
            expected = degrees if fanout == -1 else np.minimum(degrees, fanout)
            assert len(set(zip(block.dst, block.edge_ids, strict=True))) == len(block.dst)
        assert np.array_equal(np.bincount(block.dst, minlength=len(degrees)), expected)


def contents(batches):
    """All that the batches hold, in a form that can be compared."""
    return [
        [
            batch.node_data["x"].tobytes(),
            *((b.src_nodes.tolist(), b.edge_index.tolist(), b.edge_ids.tolist()) for b in batch.blocks),
        ]
        for batch in batches
    ]
