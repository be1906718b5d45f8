"""The executor."""

import concurrent.futures
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any, TypeVar

from . import _arrival, _calls, _hosts, _stages
from ._broadcast import Broadcast
from ._errors import check_counts
from ._hosts import Credentials, Path
from ._map import Map
from ._pickling import RequestPickler
from ._pool import Pool
from ._stages import Stage
from ._work import Call

T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """A pool of worker processes, which can stand in for a `ProcessPoolExecutor`.

    It starts `max_workers` on this machine, by default one for each CPU, and returns when they are
    ready. Workers are always new interpreters, whatever `mp_context` says. Each runs the
    `initializer` before its first task.

    A task whose worker dies raises `WorkerDied`, once it has had so many `attempts`. `store_dir` is
    where shared values live, in place of `/dev/shm`.

    With `hosts` and `credentials`, it uses the workers that `python -m plancast host` has started
    at those addresses instead.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        *,
        max_tasks_per_child: int | None = None,
        attempts: int = 1,
        store_dir: Path | None = None,
        hosts: Sequence[str] | None = None,
        credentials: Credentials | None = None,
    ) -> None:
        check_counts(
            max_workers=max_workers, max_tasks_per_child=max_tasks_per_child, attempts=attempts
        )
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if hosts is not None or credentials is not None:
            _check_hosts(hosts, credentials, (max_workers, max_tasks_per_child, store_dir))

        self._attempts = attempts
        self._pool: Pool | None = None
        self._starting = threading.Lock()
        self._start: Callable[[], Pool] | None
        start = initializer, tuple(initargs)
        if hosts is None:
            workers = max_workers or _hosts.default_workers()
            options = workers, store_dir or "/dev/shm", max_tasks_per_child
            self._start = functools.partial(Pool.local, *options, start)
        else:
            self._start = functools.partial(Pool.remote, list(hosts), credentials, start)

        # A module may have an executor beside its functions, and workers import it for those.
        if not _arrival.is_unpickling():
            self._open()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Has a worker call `fn`. The arguments are pickled before this returns."""
        return self._call((fn, args, kwargs), on_each=False)

    def run_on_each(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[list[T]]:
        """Has every worker call `fn` once. The future has their results, or the first failure."""
        return self._call((fn, args, kwargs), on_each=True)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Like the built-in `map`. `fn` is pickled once, and unpickled once by each worker.

        Chunks size themselves, so `chunksize` has no effect. The iterables are read at once, unless
        `buffersize` limits how many calls may be ahead of the results that have been taken.
        """
        check_counts(chunksize=chunksize, buffersize=buffersize)
        pool = self._open()
        until = None if timeout is None else time.monotonic() + timeout
        items = zip(*iterables, strict=False)
        try:
            # Not in place: as in any process pool, the function may write to its own arrays.
            function = pool.link.broadcast(fn, in_place=False)
        except Exception as error:
            return _failing(error)

        if buffersize is not None:
            futures = (self._call((function, item, {}), on_each=False) for item in items)
            return _in_order(deque(itertools.islice(futures, buffersize)), futures, until)

        work = Map(pool.link, function, deque(items), pool.workers, self._attempts)
        pool.dispatcher.add(work, is_one_query=False)
        return work.results(until)

    def broadcast(self, value: T) -> Broadcast[T]:
        """Shares `value` as it is now, and returns a handle that arrives in tasks as the value.

        Each host stores it once, and each worker unpickles it once, so tasks must not change it.
        NumPy arrays and Arrow tables in it arrive read-only, and without a copy.
        """
        return self._open().link.broadcast(value, in_place=True)

    def run_stages(self, last: Stage[T], *, attempts: int = 3) -> Future[list[T]]:
        """Runs a stage, after those that it reads. The future has its tasks' results, in order.

        A task runs up to so many times, if its worker, its host or its output is lost. An exception
        ends the whole run.
        """
        check_counts(attempts=attempts)
        link, steps = self._open().link, _stages.flatten(last)
        stages = []
        try:
            for step in steps:
                pickler = RequestPickler(link.coordinator)
                request = link.request("stage", pickler.dumps(step.call), pickler.needs)
                stages.append((request, step.tasks, step.inputs))
        except Exception as error:
            return _failed(error)

        def send(ticket: int) -> None:
            link.coordinator.run_stages(ticket, stages, attempts)

        return self._add(Call(send, is_one_task=False))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more work, and ends this machine's workers once the rest is done.

        Ctrl-C during the wait kills them.
        """
        self._start = None
        if self._pool:
            self._pool.dispatcher.close(cancel_futures)
            if wait:
                self._pool.dispatcher.join()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # Workers do not get the terminal's signals, so that a notebook's executor survives them.
        if self._pool and isinstance(error, KeyboardInterrupt):
            self._pool.dispatcher.abort()
        self.shutdown()

    @property
    def _max_workers(self) -> int:
        """Dask reads this."""
        return self._open().workers

    def _open(self) -> Pool:
        if self._pool is None:
            with self._starting:
                self._pool = self._pool or self._start_pool()
        self._pool.dispatcher.check_open()
        return self._pool

    def _start_pool(self) -> Pool:
        if self._start is None:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if _arrival.is_unpickling():
            raise RuntimeError(
                "a worker imports this module for its functions, and would start workers that do"
                ' the same; use the executor in a function, or under `if __name__ == "__main__"`'
            )
        return self._start()

    def _call(self, call: tuple[object, object, object], on_each: bool) -> Future[Any]:
        link, attempts = self._open().link, self._attempts
        try:
            body, needs = _calls.dumps(link.coordinator, call)
        except Exception as error:
            return _failed(error)

        how = link.coordinator.call_each if on_each else link.coordinator.call

        def send(ticket: int) -> None:
            how(ticket, link.request("call", body, needs), attempts)

        return self._add(Call(send, is_one_task=not on_each))

    def _add(self, call: Call) -> Future[Any]:
        self._open().dispatcher.add(call, is_one_query=True)
        return call.future


def _check_hosts(
    hosts: Sequence[str] | None, credentials: Credentials | None, local: tuple[object, ...]
) -> None:
    if isinstance(hosts, str):
        raise TypeError(f"hosts is a list of addresses; write [{hosts!r}]")
    if not hosts or credentials is None:
        raise ValueError("hosts and credentials go together; give both, and at least one host")
    if len(set(hosts)) < len(hosts):
        raise ValueError("hosts has an address twice")
    if any(option is not None for option in local):
        raise ValueError(
            "max_workers, max_tasks_per_child and store_dir are for this machine's workers; leave"
            " them out with hosts"
        )


def _failed(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _failing(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _in_order(
    ahead: deque[Future[T]], rest: Iterator[Future[T]], until: float | None
) -> Iterator[T]:
    try:
        while ahead:
            ahead[0].result(None if until is None else until - time.monotonic())
            ahead.extend(itertools.islice(rest, 1))
            yield ahead.popleft().result()
    finally:
        for future in ahead:
            future.cancel()
