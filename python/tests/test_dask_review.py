"""Collections that are made from others: what they keep alive, and which annotations they carry."""

import gc

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import pandas as pd
import pytest
from conftest import wait_until
from dask import delayed


def array():
    return (da.ones(4, chunks=2, dtype=int) + 1).persist()


def bag():
    return db.from_sequence([2] * 4, npartitions=2).map(abs).persist()


def frame():
    return (dd.from_pandas(pd.DataFrame({"a": [1] * 4}), npartitions=2) + 1).persist()


def total(parts):
    return sum(map(sum, parts))


# Each makes a collection whose value is 8, and lets go of the futures that it was made from.
DERIVED = {
    "array optimised": lambda _: dask.optimize(array().sum())[0],
    "array to delayed": lambda _: delayed(sum)(array().to_delayed()[0]) * 2,
    "array to listed delayed": lambda _: delayed(total)(list(array().to_delayed())),
    "array as argument": lambda _: delayed(sum)(array()),
    "array in argument": lambda _: delayed(total)([array()]),
    "array to frame": lambda _: dd.from_dask_array(array()).sum(),
    "bag optimised": lambda _: dask.optimize(bag().sum())[0],
    "bag to delayed": lambda _: delayed(total)(bag().to_delayed()),
    "bag item to delayed": lambda _: bag().sum().to_delayed(),
    "bag to frame": lambda _: bag().map(lambda a: {"a": a}).to_dataframe(meta={"a": int}).a.sum(),
    "bag of futures": lambda client: db.from_delayed(client.map(list, [(1, 2), (5,)])).sum(),
    "frame to delayed": lambda _: delayed(total)(frame().a.to_delayed()),
    "frame to array": lambda _: frame().a.to_dask_array().sum(),
    "frame to bag": lambda _: frame().a.to_bag().sum(),
    "frame as argument": lambda _: delayed(sum)(frame().a),
    "delayed in argument": lambda _: delayed(sum)([delayed(abs)(-8).persist()]),
}


@pytest.mark.parametrize("name", DERIVED)
def test_a_derived_collection_keeps_the_futures_that_it_needs(client, name):
    before = set(client.who_has())
    derived = DERIVED[name](client)
    gc.collect()
    client.who_has()
    assert derived.compute() == 8
    assert client.compute(derived).result() == 8
    del derived
    wait_until(lambda: gc.collect() is not None and set(client.who_has()) <= before)


@pytest.mark.parametrize("annotation", [{"retries": 1}, {"priority": 1}, {"resources": {}}])
def test_a_listed_argument_may_be_annotated_in_part(client, annotation):
    plain = delayed(abs)(-3)
    with dask.annotate(**annotation):
        annotated = delayed(abs)(plain)
    result = delayed(sum)([annotated, plain])
    assert client.compute(result).result() == 6
    assert result.persist().compute() == 6
    assert result.compute() == 6
    assert dask.compute(result, plain) == (6, 3)
