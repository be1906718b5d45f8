"""Dask's local scheduler on this executor. Only `scripts/test-python dask` runs it."""

import os

import dask
import dask.array
import dask.bag
import numpy as np
import pytest


def test_an_array_graph_gives_what_numpy_does(executor):
    numbers = np.arange(1_000_000).reshape(1000, 1000)
    blocks = dask.array.from_array(numbers, chunks=250)
    result = (blocks + blocks.T).sum(axis=0).compute(scheduler=executor)
    assert np.array_equal(result, (numbers + numbers.T).sum(axis=0))


def test_a_bag_of_lambdas_runs_in_the_workers(executor):
    with dask.config.set(scheduler=executor):
        bag = dask.bag.from_sequence(range(1000), npartitions=20)
        assert bag.map(lambda n: n * n).sum().compute() == sum(n * n for n in range(1000))
        pids = set(bag.map(lambda _: os.getpid()).compute())
    assert pids <= set(executor.run_on_each(os.getpid).result())


def test_an_exception_reaches_the_caller(executor):
    with pytest.raises(ZeroDivisionError):
        dask.delayed(divmod)(1, 0).compute(scheduler=executor)
