"""The executor beside its peers, with 16 warm workers each. `scripts/test-python bench` runs it.

The contenders of a measure alternate. Each has several turns in a row, so that what it still does
after a turn falls mostly on itself. A figure is the median of its turns, and every answer is
checked. Sharing new data is timed. Making it is not, nor is freeing it.
"""

import contextlib
import functools
import itertools
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import numpy.typing as npt

import plancast

WORKERS = 16
# How often each contender of a measure has its turns.
ROUNDS = 3
Array = npt.NDArray[np.float64]
# Takes the turn's input, and returns its answer.
Contender = Callable[[Any], object]
# What is to be cleared away once the turn has been timed.
after_turn = contextlib.ExitStack()


def nothing() -> None:
    pass


def increment(n: int) -> int:
    return n + 1


def last_byte(data: bytes) -> int:
    return data[-1]


def touch(array: Array) -> float:
    """Reads a number of every page."""
    return float(array[::512].sum())


def touch_file(path: str) -> float:
    return touch(np.load(path, mmap_mode="r"))


def call(function: Callable[..., object], *args: object) -> object:
    return function(*args)


def on_all(pool: Executor, function: Callable[..., object], *args: object) -> list[object]:
    """A process pool cannot name its workers, so it gets a task for each, wherever they run."""
    return [it.result() for it in [pool.submit(function, *args) for _ in range(WORKERS)]]


def through_file(pool: Executor, array: Array) -> list[object]:
    file = after_turn.enter_context(tempfile.NamedTemporaryFile(dir="/dev/shm"))  # noqa: SIM115
    np.save(file, array)
    file.flush()
    return on_all(pool, touch_file, file.name)


def measure(
    title: str, turns: int, case: Callable[[], tuple[object, object]], **contenders: Contender
) -> None:
    """`case` makes a new input and its answer. A contender's very first turn only warms up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for (name, contender), _ in itertools.product(contenders.items(), range(turns)):
            given, expected = case()
            began = time.perf_counter()
            answer = contender(given)
            times[name].append(time.perf_counter() - began)
            after_turn.close()
            if answer != expected:
                sys.exit(f"{name} gave a wrong answer in: {title}")

    print(title)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    for name, median in medians.items():
        ratio = median / medians["plancast"]
        print(f"  {name:22}{median * 1e3:10.3f} ms{ratio:8.2f}x", flush=True)


def start_up() -> None:
    def starting(kind: Callable[[int], Executor]) -> Contender:
        return lambda _: on_all(after_turn.enter_context(kind(WORKERS)), nothing)

    measure(
        "starting, and a first task for each worker",
        1,
        lambda: (None, [None] * WORKERS),
        plancast=starting(plancast.Executor),
        ProcessPoolExecutor=starting(ProcessPoolExecutor),
    )


def small_tasks(ours: plancast.Executor, pool: Executor) -> None:
    def round_trips(executor: Executor) -> Contender:
        return lambda count: [executor.submit(nothing).result() for _ in range(count)]

    measure(
        "100 round trips of an empty task",
        10,
        lambda: (100, [None] * 100),
        plancast=round_trips(ours),
        ProcessPoolExecutor=round_trips(pool),
    )
    measure(
        "map of 100,000 small tasks",
        1,
        lambda: (range(100_000), list(range(1, 100_001))),
        plancast=lambda numbers: list(ours.map(increment, numbers)),
        ProcessPoolExecutor=lambda numbers: list(pool.map(increment, numbers)),
        with_chunksize_1000=lambda numbers: list(pool.map(increment, numbers, chunksize=1000)),
    )


def large_result(ours: plancast.Executor, pool: Executor) -> None:
    def fetching(executor: Executor) -> Contender:
        return lambda count: touch(executor.submit(np.ones, count).result())

    measure(
        "a result of 50 MB",
        4,
        lambda: (50_000_000 // 8, touch(np.ones(50_000_000 // 8))),
        plancast=fetching(ours),
        ProcessPoolExecutor=fetching(pool),
    )


def new_function() -> tuple[object, object]:
    data = os.urandom(100_000)
    return functools.partial(last_byte, data), [data[-1]] * WORKERS


def new_array() -> tuple[Array, object]:
    array = np.full(50_000_000 // 8, float(os.urandom(1)[0]))
    return array, [touch(array)] * WORKERS


def shared_data(ours: plancast.Executor, pool: Executor) -> None:
    with ray_actors() as through_ray, joblib.Parallel(WORKERS) as parallel:
        measure(
            "a new function with 100 KB of data, on every worker",
            50,
            new_function,
            plancast=lambda function: ours.run_on_each(function).result(),
            ProcessPoolExecutor=lambda function: on_all(pool, function),
            Ray=lambda function: through_ray(call, function),
        )
        measure(
            "a new 50 MB array, on every worker",
            10,
            new_array,
            plancast=lambda array: ours.run_on_each(touch, ours.broadcast(array)).result(),
            Ray=lambda array: through_ray(touch, array),
            file_in_dev_shm=lambda array: through_file(pool, array),
            joblib=lambda array: parallel(joblib.delayed(touch)(array) for _ in range(WORKERS)),
        )


def cold_memory(ours: plancast.Executor, pool: Executor) -> None:
    handles = []

    def keeping(array: Array) -> object:
        handles.append(ours.broadcast(array))
        return ours.run_on_each(touch, handles[-1]).result()

    measure(
        "the same, with no dropped array whose memory could be used again",
        5,
        new_array,
        plancast=keeping,
        file_in_dev_shm=lambda array: through_file(pool, array),
    )


def copies(ours: plancast.Executor) -> None:
    def private_bytes() -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon"))

    def in_use() -> int:
        shm = os.statvfs("/dev/shm")
        workers = sum(ours.run_on_each(private_bytes).result())
        return (shm.f_blocks - shm.f_bfree) * shm.f_frsize + workers + private_bytes()

    array, _ = new_array()
    before = in_use()
    handle = ours.broadcast(array)
    ours.run_on_each(touch, handle).result()
    print(f"copies of a broadcast array in memory: {(in_use() - before) / array.nbytes:.2f}")


@contextlib.contextmanager
def ray_actors() -> Iterator[Callable[[Callable[..., object], object], object]]:
    """Gives a way to call a function on each actor, with an argument that is `put` once.

    Ray 2.61.0 asks cloud metadata addresses at its start unless `~/ray_bootstrap_config.yaml`
    exists, and again if it finds a TPU. It also finds its own address by way of a public one,
    unless its clusters are off. Read its source for more before you take another version.
    """
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray runs only with no network; use scripts/test-python bench")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ.update(
            HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"
        )
        # It reads those variables as it is imported.
        import ray

        if ray.__version__ != "2.61.0":
            sys.exit(f"the probes of Ray {ray.__version__} have not been checked; install 2.61.0")

        class Worker:
            def run(self, function: Callable[..., object], argument: object) -> object:
                return function(argument)

        def on_each(function: Callable[..., object], argument: object) -> object:
            shared = ray.put(argument)
            return ray.get([actor.run.remote(function, shared) for actor in actors])

        ray.init(
            "local", num_cpus=WORKERS, resources={"TPU": 0}, include_dashboard=False, _temp_dir=home
        )
        try:
            actors = [ray.remote(Worker).remote() for _ in range(WORKERS)]
            yield on_each
        finally:
            ray.shutdown()


def main(parts: list[str]) -> None:
    if unknown := set(parts) - {"small", "shared"}:
        sys.exit(f"the parts are small and shared, not {', '.join(unknown)}")

    if "small" in parts:
        start_up()

    # The pool forks, so it goes first, while this process has one thread.
    with ProcessPoolExecutor(WORKERS) as pool:
        on_all(pool, time.sleep, 0.1)
        with plancast.Executor(WORKERS) as ours:
            if "small" in parts:
                small_tasks(ours, pool)
            if "shared" in parts:
                ours.run_on_each(touch, np.zeros(1)).result()
                copies(ours)
                shared_data(ours, pool)
                cold_memory(ours, pool)
                large_result(ours, pool)


if __name__ == "__main__":
    main(sys.argv[1:] or ["small", "shared"])
