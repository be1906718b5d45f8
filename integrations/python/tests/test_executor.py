import asyncio
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from support import die, tally, wait_until

import plancast


class Counted:
    """A function that counts how often it is pickled and unpickled."""

    def __init__(self, directory):
        self.directory = directory

    def __getstate__(self):
        tally(self.directory / "pickled")
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        tally(self.directory / f"unpickled-{os.getpid()}")

    def __call__(self, n):
        return n + 1


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


class HttpError(Exception):
    def __init__(self, status, *, url):
        super().__init__(f"{url} gave {status}")
        self.status = status


def test_a_long_map_pickles_its_function_once_and_each_worker_unpickles_it_once(executor, tmp_path):
    assert list(executor.map(Counted(tmp_path), range(50_000))) == list(range(1, 50_001))

    assert (tmp_path / "pickled").read_text() == "."
    assert {path.read_text() for path in tmp_path.glob("unpickled-*")} == {"."}


def test_a_map_whose_items_turn_slow_runs_each_once_and_on_several_workers(executor, tmp_path):
    def work(n):
        tally(tmp_path / "calls")
        time.sleep(0.06 if 1000 <= n < 1020 else 0)
        return n, os.getpid()

    numbers, pids = zip(*executor.map(work, range(3000)), strict=True)

    assert numbers == tuple(range(3000))
    assert (tmp_path / "calls").stat().st_size == 3000
    assert len(set(pids[1000:1020])) > 1


def test_calls_in_one_chunk_share_neither_arguments_nor_results(executor):
    def overwrite(n, scratch, reused=[None]):  # noqa: B006
        scratch.append(n)
        reused[0] = scratch
        return reused

    results = executor.map(overwrite, range(500), itertools.repeat([]))
    assert list(results) == [[[n]] for n in range(500)]


def test_a_map_with_a_buffer_takes_an_endless_input(executor):
    squares = executor.map(lambda n: n * n, itertools.count(), buffersize=4)
    assert list(itertools.islice(squares, 10)) == [n * n for n in range(10)]


def test_an_empty_map_gives_nothing(executor):
    assert list(executor.map(abs, [])) == []


def test_a_function_runs_once_on_every_worker(executor):
    pids = executor.run_on_each(os.getpid).result()
    assert len(pids) == len(set(pids)) == 3


def test_an_exception_keeps_its_type_attributes_and_traceback(executor):
    def fetch():
        raise HttpError(404, url="here")

    error = executor.submit(fetch).exception()

    assert (type(error), error.status, str(error)) == (HttpError, 404, "here gave 404")
    assert 'raise HttpError(404, url="here")' in "".join(traceback.format_exception(error))


def raise_with_a_lock(_):
    raise ValueError(threading.Lock())


@pytest.mark.parametrize(
    ("function", "argument", "error"),
    [
        (id, threading.Lock(), TypeError),
        (id, Unreadable(), ValueError),
        (lambda _: threading.Lock(), 0, TypeError),
        (lambda _: Unreadable(), 0, ValueError),
        (raise_with_a_lock, 0, pickle.PicklingError),
        (lambda n: 1 / n, 0, ZeroDivisionError),
    ],
)
def test_a_failure_shows_in_its_own_future_or_place(executor, function, argument, error):
    failing, sound = executor.submit(function, argument), executor.submit(abs, -1)
    assert (type(failing.exception()), sound.result()) == (error, 1)

    functions, arguments = [abs] * 1000, list(range(1000))
    functions[700], arguments[700] = function, argument
    results = executor.map(lambda f, x: f(x), functions, arguments)
    assert list(itertools.islice(results, 700)) == list(range(700))
    with pytest.raises(error):
        next(results)


def test_a_map_of_nothing_but_unpicklable_items_fails_at_the_first(executor):
    with pytest.raises(TypeError, match="pickle"):
        next(executor.map(id, [threading.Lock()] * 5000))


def test_large_arguments_and_results_arrive_whole_and_writable(executor):
    def double(array):
        array *= 2
        return array

    array = np.arange(10_000_000)
    result = executor.submit(double, array).result()
    result += 1
    assert np.array_equal(result, array * 2 + 1)
    assert [len(it) for it in executor.map(bytes, [3 << 20] * 20)] == [3 << 20] * 20


def test_a_killed_worker_fails_only_its_own_task(executor, tmp_path):
    def hold():
        tally(tmp_path / "holding")
        wait_until((tmp_path / "go").exists)
        return "held"

    holding = executor.submit(hold)
    wait_until((tmp_path / "holding").exists)
    killed = executor.submit(die)
    queued = [executor.submit(abs, -n) for n in range(50)]

    assert isinstance(killed.exception(), plancast.WorkerDied)
    assert isinstance(killed.exception(), BrokenProcessPool)
    (tmp_path / "go").touch()
    assert holding.result() == "held"
    assert [future.result() for future in queued] == list(range(50))
    assert len(set(executor.run_on_each(os.getpid).result())) == 3


def test_a_kill_in_a_map_costs_only_its_own_call(tmp_path):
    def work(n):
        tally(tmp_path / "calls")
        return die() if n in (700, 701) else n

    with plancast.Executor(2) as executor:
        results = executor.map(work, range(2000))
    assert (tmp_path / "calls").stat().st_size == 2000

    assert list(itertools.islice(results, 700)) == list(range(700))
    with pytest.raises(plancast.WorkerDied):
        next(results)


def test_a_child_that_returns_from_a_call_runs_no_other(executor, tmp_path):
    def work(n):
        tally(tmp_path / "calls")
        if n == 700 and (child := os.fork()):
            os.waitpid(child, 0)
        return n

    assert list(executor.map(work, range(2000))) == list(range(2000))
    assert (tmp_path / "calls").stat().st_size == 2000


def test_a_class_that_comes_home_keeps_its_own_methods(executor):
    class Scale:
        def get(self):
            return scale

    scale = 2
    returned = executor.submit(Scale).result()
    scale = 3
    assert (type(returned), returned.get()) == (Scale, 3)


def test_with_attempts_a_killed_task_runs_again_on_an_initialized_worker(tmp_path):
    def work(n):
        tally(tmp_path / "calls")
        if n == 700 and tally(tmp_path / "tries") < 3:
            die()
        return n * int(os.environ["FACTOR"])

    def initializer():
        os.environ["FACTOR"] = "2"

    with plancast.Executor(1, initializer=initializer, attempts=3) as executor:
        assert list(executor.map(work, range(1000))) == list(range(0, 2000, 2))
    assert (tmp_path / "calls").stat().st_size == 1002


def test_a_cancelled_future_never_runs_and_the_others_keep_their_order(tmp_path):
    with plancast.Executor(1) as executor:
        executor.submit(wait_until, (tmp_path / "go").exists)
        futures = [executor.submit(tally, tmp_path / "calls") for _ in range(10)]
        assert futures.pop(5).cancel()
        (tmp_path / "go").touch()
    assert [future.result() for future in futures] == list(range(1, 10))


def test_shutting_down_can_cancel_the_rest_of_a_map():
    executor = plancast.Executor(1)
    results = executor.map(time.sleep, [0.1] * 1000)
    executor.shutdown(cancel_futures=True)
    with pytest.raises(CancelledError):
        list(results)


def test_a_worker_is_replaced_after_so_many_calls_even_within_a_map():
    with plancast.Executor(1, max_tasks_per_child=4) as executor:
        pids = list(executor.map(lambda _: os.getpid(), range(10)))
    assert sorted(map(pids.count, set(pids))) == [2, 4, 4]


def test_a_failing_initializer_breaks_the_executor_with_its_exception():
    with plancast.Executor(1, initializer=int, initargs=("one",)) as executor:
        results = executor.map(abs, range(100))
        with pytest.raises(BrokenProcessPool) as raised:
            next(results)
        assert isinstance(raised.value.__cause__, ValueError)
        with pytest.raises(BrokenProcessPool):
            executor.submit(abs, 1)


def test_a_lock_that_only_a_fork_could_inherit_is_refused_with_the_remedy():
    lock = multiprocessing.get_context("fork").Lock()
    with pytest.raises(TypeError, match="get_context"):
        plancast.Executor(1, initializer=id, initargs=(lock,))


def test_a_worker_takes_signals_as_any_process_does(executor):
    assert executor.submit(signal.pthread_sigmask, signal.SIG_BLOCK, []).result() == set()


def test_threads_and_callbacks_can_submit(executor):
    def chain(n, results):
        done = threading.Event()

        def again(first):
            results[n] = executor.submit(abs, first.result() - 1000)
            done.set()

        executor.submit(abs, -n).add_done_callback(again)
        done.wait()

    results = {}
    threads = [threading.Thread(target=chain, args=(n, results)) for n in range(50)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [results[n].result() for n in range(50)] == [1000 - n for n in range(50)]


def test_asyncio_runs_calls_in_it(executor):
    async def main():
        loop = asyncio.get_running_loop()
        with pytest.raises(ZeroDivisionError):
            await loop.run_in_executor(executor, divmod, 1, 0)
        return await asyncio.gather(*(loop.run_in_executor(executor, abs, -n) for n in range(100)))

    assert asyncio.run(main()) == list(range(100))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_workers": 2.5}, "must be an integer"),
        ({"attempts": 0}, "greater than 0"),
        ({"hosts": "node1:7400"}, "list of addresses"),
        ({"hosts": ["127.0.0.1:7400"]}, "credentials"),
        ({"store_dir": "/nonexistent"}, "/nonexistent"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError, plancast.Error), match=message):
        plancast.Executor(**options)
