import multiprocessing

import numpy as np
import pytest
from support import mapped_file

import plancast


@pytest.fixture
def store(tmp_path):
    store = plancast.Store(tmp_path / "store")
    yield store
    store.remove()


def echo(store, name):
    array = store.wait("array")
    store.publish(name, (int(array.sum()), mapped_file(array.ctypes.data)[0] != ""), readers=1)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_other_processes_wait_for_a_value_and_read_it_in_place(store, method):
    context = multiprocessing.get_context(method)
    processes = [context.Process(target=echo, args=(store, name)) for name in "ab"]
    for process in processes:
        process.start()

    store.publish("array", np.ones(1_000_000), readers=2)
    for process in processes:
        process.join()

    assert [store.wait(name) for name in "ab"] == [(1_000_000, True)] * 2
    with pytest.raises(plancast.Error, match="'array'") as raised:
        store.wait("array")
    assert raised.value.kind == "Consumed"


def test_every_wait_ends_with_its_cause(store):
    with pytest.raises(TimeoutError):
        store.wait("late", timeout=0.1)

    store.cancel("late", "the client went away")
    with pytest.raises(plancast.Error, match="the client went away"):
        store.wait("late")

    with plancast.Store(store.name) as other:
        other.publish("leased", 1)
        assert store.wait("leased") == store.wait("leased") == 1
    with pytest.raises(plancast.Error):
        store.wait("leased")


def test_a_key_is_used_once(store):
    store.publish("plan", "first")
    with pytest.raises(plancast.Error, match="'plan'"):
        store.publish("plan", "second")
    assert store.wait("plan") == "first"


def test_a_value_outlives_its_key_and_its_store(tmp_path):
    store = plancast.Store(tmp_path / "store")
    store.publish("sevens", np.full(1000, 7))
    sevens = store.wait("sevens")[10:]
    store.cancel("sevens")
    store.publish("eights", np.full(1000, 8))
    store.remove()
    assert set(sevens) == {7}


def test_a_store_that_runs_out_of_entries_can_be_made_with_more(tmp_path):
    store = plancast.Store(tmp_path / "small", entries=10)
    with pytest.raises(plancast.Error, match=r"all 10 entries.*more entries"):
        for n in range(11):
            store.publish(str(n), n)
    with pytest.raises(plancast.Error, match="is 10, not 6000"):
        plancast.Store(store.name, entries=6000)

    store = plancast.Store(tmp_path / "large", entries=6000)
    for n in range(5000):
        store.publish(str(n), n)
    assert plancast.Store(store.name).wait("4999") == 4999


def test_waits_for_one_small_value_share_a_mapping(store):
    store.publish("sevens", np.full(4, 7))
    arrays = [store.wait("sevens") for _ in range(3)]
    assert len({array.ctypes.data for array in arrays}) == 1
    del arrays[:2]
    assert list(arrays[0]) == [7] * 4


def test_a_value_outlives_a_handle_that_was_only_dropped(store):
    plancast.Store(store.name).publish("five", 5)
    assert store.wait("five") == 5
