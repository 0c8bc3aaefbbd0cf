"""Computations that move rows, each checked against pandas, NumPy or plain Python on the default client.

Most have over sixteen partitions, and so two stages.
"""

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
from pandas.testing import assert_frame_equal, assert_series_equal

CASES = []


def case(function):
    def without_converting_objects():
        with dask.config.set({"dataframe.convert-string": False}):
            function()

    without_converting_objects.__name__ = function.__name__
    CASES.append(without_converting_objects)


def make_table(rows=600):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "key": rng.integers(50, size=rows),
            "value": rng.permutation(rows),
            "text": pd.array(rng.choice(["ant", "bee", "çat", "", None], rows), dtype="str"),
            "kind": pd.Categorical(rng.choice(["u", "v", "w"], rows), categories=["w", "v", "u", "unused"]),
            "maybe": pd.array(rng.choice([1, 2, None], rows), dtype="Int64"),
            "when": pd.date_range("2020-03-01", periods=rows, freq="7h", tz="Europe/Paris"),
            "thing": [(n, "x") if n % 2 else {"n": n} for n in range(rows)],
        }
    )


def assert_same_rows(got, expected, index=True):
    got, expected = (table.sort_values("value", ignore_index=not index) for table in (got, expected))
    assert_frame_equal(got, expected)


def make_frame(partitions=18):
    """A third of its partitions are empty."""
    table = make_table()
    frame = dd.from_pandas(table, partitions)
    return frame.map_partitions(lambda part: part[part.index >= 200]), table[200:]


@case
def shuffle_keeps_types_and_order():
    frame, table = make_frame()
    for on, count in [("key", 18), ("text", 40), (["kind", "maybe"], 3)]:
        parts = dask.compute(*frame.shuffle(on, npartitions=count).to_delayed())
        assert len(parts) == count
        assert all(part.index.is_monotonic_increasing and part.dtypes.equals(table.dtypes) for part in parts)
        assert sum(len(part.drop_duplicates(on)) for part in parts) == len(table.drop_duplicates(on))
        assert_same_rows(pd.concat(parts), table)


@case
def some_partitions_of_a_shuffle():
    frame, _ = make_frame()
    shuffled = frame[["key", "value"]].shuffle("key", ignore_index=True, max_branch=3)
    parts = dask.compute(*shuffled.to_delayed())
    assert_frame_equal(shuffled.partitions[[11, 2]].compute(), pd.concat([parts[11], parts[2]]))
    assert all(part.index.equals(pd.RangeIndex(len(part))) for part in parts)


@case
def categories_that_differ_between_partitions():
    frame, table = make_frame()
    got = frame.assign(text=frame.text.astype("category")).shuffle("key").compute()
    assert isinstance(got.text.dtype, pd.CategoricalDtype)
    assert_same_rows(got.astype({"text": "str"}), table)


@case
def merge():
    frame, table = make_frame()
    other = pd.DataFrame({"key": np.arange(25, 75), "label": [f"n{n}" for n in range(50)]})
    for how in ("inner", "left", "outer"):
        got = frame.merge(dd.from_pandas(other, 7), on="key", how=how, broadcast=False).compute()
        columns = ["key", "value"]
        got, expected = (
            rows.sort_values(columns, ignore_index=True)
            for rows in (got, table.merge(other, on="key", how=how))
        )
        assert_frame_equal(got, expected, check_dtype=False)


@case
def sort_values():
    frame, table = make_frame()
    assert_frame_equal(frame.sort_values("value").compute(), table.sort_values("value"))
    options = {"by": ["text", "value"], "ascending": False, "na_position": "first"}
    assert_frame_equal(frame.sort_values(**options).compute(), table.sort_values(**options))


@case
def set_index():
    frame, table = make_frame()
    indexed = frame.set_index("value")
    assert_frame_equal(indexed.compute(), table.set_index("value").sort_index())
    assert_frame_equal(indexed.loc[100:140].compute(), table.set_index("value").sort_index().loc[100:140])


@case
def group_by():
    frame, table = make_frame()
    for by in ("key", ["kind", "text"]):
        got = frame.groupby(by, observed=True).value.agg(["sum", "first", "last"], split_out=17).compute()
        expected = table.groupby(by, observed=True).value.agg(["sum", "first", "last"])
        assert_frame_equal(got.sort_index(), expected, check_dtype=False)
    got = frame.groupby("key").value.apply(lambda values: values.iloc[0], meta=("value", "int64")).compute()
    assert_series_equal(got.sort_index(), table.groupby("key").value.first())
    assert_series_equal(
        frame.groupby("key").value.median().compute().sort_index(), table.groupby("key").value.median()
    )


@case
def drop_duplicates():
    frame, table = make_frame()
    for keep in ("first", "last"):
        got = frame.drop_duplicates(["key", "text"], keep=keep).compute()
        assert_same_rows(got, table.drop_duplicates(["key", "text"], keep=keep))
    assert sorted(frame.key.unique().compute()) == sorted(table.key.unique())


@case
def group_a_bag():
    keys = ["ant", b"bee", None, 1, 1.0, True, ("cat", 2), frozenset("xyz"), 2.5]
    items = [{"key": keys[n % len(keys)] if n % 3 else f"k{n % 40}", "n": n} for n in range(500)]
    expected = {}
    for item in items[100:]:
        expected.setdefault(item["key"], []).append(item)
    bag = db.from_sequence(items, npartitions=20).filter(lambda item: item["n"] >= 100)
    for count in (None, 3):
        groups = bag.groupby(lambda item: item["key"], npartitions=count)
        assert groups.npartitions == (count or 20)
        got = groups.compute()
        assert (len(got), dict(got)) == (len(expected), expected)


@case
def rechunk_arrays_of_every_kind():
    numbers = np.arange(20 * 6 * 8).reshape(20, 6, 8)
    for values in (numbers, numbers.astype(str).astype(object), np.ma.masked_less(numbers, 100)):
        got = da.from_array(values, (1, -1, -1), asarray=False).rechunk((-1, 1, 2)).compute()
        assert (type(got), got.dtype, got.tolist()) == (type(values), values.dtype, values.tolist())


@case
def rechunk_beside_unknown_sizes():
    values = np.arange(20 * 20 * 6).reshape(6, 20, 20)
    x = da.from_array(values, (2, 1, -1))
    chosen = x[x[:, 0, 0] > 900]
    assert np.isnan(chosen.shape[0])
    np.testing.assert_array_equal(chosen.rechunk({1: -1, 2: 1}).compute(), values[values[:, 0, 0] > 900])
