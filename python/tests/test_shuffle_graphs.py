"""The graphs of shuffles and rechunks: their answers for any shape, and their size. No cluster runs."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import itertools
import math
import pickle
import random
import uuid
from collections import Counter

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask._task_spec import DataNode, convert_legacy_graph

from whimbrel._shuffle import arrays, bags, frames, patches
from whimbrel._shuffle.bundle import Bundle
from whimbrel._shuffle.exchange import exchange
from whimbrel._shuffle.hashing import stable_hash
from whimbrel._shuffle.stages import BRANCH


@pytest.fixture(params=[True, False], ids=["one host", "several hosts"])
def shared_memory(request, monkeypatch):
    for module in (arrays, bags, frames):
        monkeypatch.setattr(module, "workers_share_memory", lambda: request.param)
    patches.claim(request)
    with dask.config.set(scheduler="sync"):
        yield request.param
    patches.release(request)


class Pairs:
    """The cargo of lists of ``(output, anything)``."""

    begin = end = staticmethod(list)

    def split(self, block, bounds):
        assert all(bounds[0] <= output < bounds[-1] for output, _ in block)
        return [[row for row in block if low <= row[0] < high] for low, high in itertools.pairwise(bounds)]

    def join(self, blocks):
        return [row for block in blocks for row in block]


def test_every_row_reaches_its_output_in_order(shared_memory):
    rng = random.Random(0)
    for inputs, outputs, branch in itertools.product([1, 2, 7, 30, 300], [1, 2, 5, 33], [2, 3, None]):
        parts = [[(rng.randrange(outputs), (at, n)) for n in range(rng.randrange(4))] for at in range(inputs)]
        data = {("in", at): DataNode(("in", at), part) for at, part in enumerate(parts)}
        wanted = rng.choices(range(outputs), k=outputs)
        tasks = exchange("out", Pairs(), list(data), outputs, wanted, branch, shared_memory)
        assert list(dask.get(data | tasks, [("out", at) for at in range(outputs)])) == [
            [row for part in parts for row in part if row[0] == output] for output in wanted
        ]


def random_chunks(rng, length):
    cuts = sorted(rng.choices(range(length + 1), k=rng.choice([0, 0, 1, 3, length])))
    return tuple(high - low for low, high in itertools.pairwise([0, *cuts, length]))


def test_any_chunks_become_any_others(shared_memory, monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(arrays, "_are_pieces_scattered", lambda *_: rng.random() < 0.5)
    for _ in range(80):
        shape = [rng.randint(1, 14 - 3 * axes) for axes in [rng.randint(1, 4)] for _ in range(axes)]
        values = np.arange(math.prod(shape)).reshape(shape)
        old, new = (tuple(random_chunks(rng, length) for length in shape) for _ in range(2))
        x = da.from_array(values, old).rechunk(new, threshold=rng.choice([2, 3, None]))
        assert x.chunks == new
        blocks = dask.get(x.dask, list(dask.core.flatten(x.__dask_keys__())))
        for block, where in zip(blocks, da.core.slices_from_chunks(new), strict=True):
            np.testing.assert_array_equal(block, values[where], strict=True)


def measure(graph):
    """The tasks, the edges, and the most readers of one result."""
    tasks = convert_legacy_graph(dict(graph))
    readers = Counter(key for task in tasks.values() for key in task.dependencies)
    return len(tasks), readers.total(), max(readers.values())


def shuffled_frame(count):
    return dd.from_pandas(pd.DataFrame({"x": range(count)}), count).shuffle("x").optimize().dask


def grouped_bag(count):
    return db.range(count, count).groupby(str).dask


def turned_array(count):
    return da.ones((count, count), chunks=(1, -1)).rechunk((-1, 1)).dask


@pytest.mark.parametrize("build", [shuffled_frame, grouped_bag, turned_array])
def test_ten_times_the_partitions_make_about_ten_times_the_graph(shared_memory, build):
    (few_tasks, few_edges, _), (tasks, edges, readers) = measure(build(100)), measure(build(1000))
    # There is one more stage.
    assert tasks <= 16 * few_tasks
    assert edges <= 16 * few_edges
    assert readers <= BRANCH


@pytest.mark.parametrize(
    ("shape", "old", "new"),
    [
        ((5000, 3000), (1, -1), (-1, 1)),
        ((1000, 64, 64), (1, -1, -1), (-1, 2, 2)),
        ((2,) * 12, (1,) * 6 + (2,) * 6, (2,) * 6 + (1,) * 6),
    ],
)
def test_no_stage_of_a_rechunk_makes_much_larger_blocks(shape, old, new):
    old, new = (da.core.normalize_chunks(chunks, shape) for chunks in (old, new))
    steps = arrays.plan(old, new, BRANCH)
    sizes = [math.prod(map(max, chunks)) for chunks in (old, *steps)]
    assert len(steps) > 1
    assert max(sizes) <= 2 * max(sizes[0], sizes[-1])


@pytest.mark.parametrize("shared_memory", [True], indirect=True)
def test_blocks_are_tiled_only_where_their_pieces_are_scattered(shared_memory):
    def steps(old, new):
        keys = da.ones((10_000, 10_000), chunks=old).rechunk(new).dask
        return Counter(map(dask.utils.key_split, keys)) - Counter(ones_like=len(keys))

    assert steps((-1, 125), (125, -1)) == {"rechunk": 80}
    assert steps((125, -1), (-1, 125)) == {"rechunk": 80, "rechunk-tile": 80}


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_bundle_decodes_only_the_piece_that_is_taken():
    bundle = pickle.loads(pickle.dumps(Bundle([Unloadable(), np.arange(3)]), 5))
    assert bundle.take(1).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="not a number"):
        pickle.loads(pickle.dumps(bundle.cut(0), 4)).take(0)


class Caseless(str):
    def __eq__(self, other):
        return self.lower() == other.lower()

    def __hash__(self):
        return hash(self.lower())


@dataclasses.dataclass(frozen=True)
class Point:
    x: float


class Colour(enum.StrEnum):
    RED = "red"


NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)


@pytest.mark.parametrize(
    "equals",
    [
        [
            1,
            1.0,
            True,
            np.True_,
            np.int8(1),
            np.float32(1),
            1 + 0j,
            decimal.Decimal(1),
            fractions.Fraction(1),
        ],
        ["red", np.str_("red"), Colour.RED],
        [(1, "a", None), (1.0, "a", None)],
        [frozenset([1, "a"]), frozenset(["a", True])],
        [NOON, NOON.astimezone(datetime.timezone(datetime.timedelta(hours=-13))), pd.Timestamp(NOON)],
        [datetime.timedelta(hours=25), pd.Timedelta(hours=25)],
        [Caseless("A"), Caseless("a")],
        [Point(1), Point(1.0)],
    ],
)
def test_equal_keys_hash_alike(equals):
    assert len(set(equals)) == 1
    assert len({stable_hash(key) for key in equals}) == 1


@pytest.mark.parametrize("make", [int, str, uuid.UUID, datetime.date.fromordinal, lambda n: (str(n), None)])
def test_keys_spread_over_the_partitions(shared_memory, make):
    keys = [make(int=n) if make is uuid.UUID else make(n) for n in range(8, 3208, 8)]
    sizes = db.from_sequence(keys, npartitions=8).groupby(lambda key: key).map_partitions(lambda p: [len(p)])
    assert min(sizes.compute()) > 20
