import gc
import os
import pickle
import sys

import numpy as np
import pyarrow as pa
import pytest
from support import bytes_used, mapped_file, wait_until

import plancast

GRID = np.arange(1_000_000).reshape(1000, 1000)


@pytest.mark.parametrize(
    "array",
    [GRID, GRID.T, GRID[::2, ::3], GRID.astype("datetime64[s]"), GRID[:1, :3]],
    ids=["rows", "columns", "strided", "dates", "tiny"],
)
def test_every_worker_reads_the_same_memory_and_cannot_write_it(executor, array):
    def look(arrived):
        with pytest.raises(ValueError, match="WRITEABLE"):
            arrived.flags.writeable = True
        return mapped_file(arrived.ctypes.data)

    handle = executor.broadcast(array)
    ((file, offset),) = set(executor.run_on_each(look, handle).result())

    assert file.startswith("/dev/shm/") and offset % 64 == 0
    back = executor.submit(lambda it: it, handle).result()
    assert np.array_equal(back, array) and back.dtype == array.dtype


def test_an_arrow_table_arrives_in_place(executor):
    def look(table):
        buffer = table["name"].chunk(0).buffers()[2]
        return table["name"][-1].as_py(), buffer.is_mutable, mapped_file(buffer.address)

    table = executor.broadcast(pa.table({"name": [f"row {n}" for n in range(100_000)]}))
    ((last, is_mutable, (file, _)),) = set(executor.run_on_each(look, table).result())
    assert (last, is_mutable, file[:9]) == ("row 99999", False, "/dev/shm/")


def test_a_handle_arrives_as_its_value_wherever_it_is(executor):
    ten = executor.broadcast(10)
    nested = executor.broadcast({"ten": ten})

    assert executor.submit(lambda it, by: it[0]["ten"] * by, [nested], by=ten).result() == 100
    assert list(executor.map(lambda a, b: a * ten + b, [1, 2], [ten, ten])) == [20, 30]


def test_each_item_of_a_map_can_have_a_handle_of_its_own(executor):
    handles = [executor.broadcast(n) for n in range(1500)]
    assert list(executor.map(abs, handles)) == list(range(1500))


def test_a_handle_is_for_its_own_executor_only(executor):
    with plancast.Executor(1) as other:
        foreign = other.broadcast(1)
    assert "executor that made it" in str(executor.submit(abs, foreign).exception())
    with pytest.raises(TypeError):
        pickle.dumps(foreign)


def test_what_a_worker_keeps_stays_valid_and_its_memory_goes_with_it(tmp_path):
    def keep(table):
        sys.kept = table["n"]

    def table_of(n):
        return executor.broadcast(pa.table({"n": np.full(2_000_000, n)}))

    with plancast.Executor(1, store_dir=tmp_path) as executor:
        idle = bytes_used(tmp_path)
        executor.submit(keep, table_of(7)).result()
        for other in range(10):
            executor.submit(len, table_of(other)).result()
        wait_until(lambda: bytes_used(tmp_path) < idle + 24_000_000)
        assert executor.submit(lambda: sys.kept.unique().to_pylist()).result() == [7]

        executor.submit(delattr, sys, "kept").result()
        wait_until(lambda: bytes_used(tmp_path) < idle + 8_000_000)


def test_a_finished_map_leaves_nothing_in_the_store(tmp_path):
    gc.disable()
    try:
        with plancast.Executor(2, store_dir=tmp_path) as executor:
            idle = bytes_used(tmp_path)
            results = executor.map(os.urandom(20_000_000).count, [b"a", b"b"])
            assert min(results) > 0
            wait_until(lambda: bytes_used(tmp_path) < idle + 8_000_000)
    finally:
        gc.enable()
