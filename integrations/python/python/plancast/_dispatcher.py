"""An executor's thread, which owns its host and delivers its results."""

import atexit
import itertools
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool

from . import _native
from ._errors import Error
from ._work import InitializerFailed, Postponed, Query, Result, Work

# How long a wait for the host lasts between two looks at whether to give it up.
_SLICE_SECONDS = 0.05

_running: set["Dispatcher"] = set()
_is_exiting = False


class Dispatcher:
    """Keeps two queries out for each worker. The rest wait here, where they can be cancelled.

    `connect` runs in the thread, so that Ctrl-C need not wait for a name server or a silent host.
    It adds hosts to the coordinator, and returns the number of their workers.
    """

    def __init__(
        self,
        coordinator: _native.Coordinator,
        host: _native.Host | None,
        connect: Callable[[], int],
    ) -> None:
        self._coordinator = coordinator
        self._host = host
        self._pid = os.getpid()
        self._tickets = itertools.count(1)
        self.workers: Future[int] = Future()

        # Guards all below. It is reentrant because a finalizer may call `close` under it. No code
        # of the user's is called under it.
        self._lock = threading.RLock()
        self._queue: deque[Work] = deque()
        self._out: dict[int, Query] = {}
        self._max_out = 0
        # The addresses of queries that found a store full. Until they end, one is out at a time.
        self._postponed: set[int] = set()
        self._is_closing = False
        self._cancels_queue = False
        self.broken: BaseException | None = None

        self._thread = threading.Thread(
            target=self._run, args=(connect,), name="plancast-dispatcher", daemon=True
        )
        _running.add(self)
        self._thread.start()

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise Error("an executor cannot be used in a forked child; make another", "Forked")
        if self.broken is not None:
            raise BrokenProcessPool(str(self.broken)) from self.broken.__cause__
        if self._is_closing or _is_exiting:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add(self, work: Work, is_one_query: bool) -> None:
        with self._lock:
            self.check_open()
            # Sending it from this thread saves waking the other.
            query = None
            if is_one_query and not self._queue and self._has_room():
                query = work.next_query()
            if query is None:
                self._queue.append(work)
                if self._has_room():
                    self._coordinator.interrupt()
                return
            ticket = next(self._tickets)
            self._out[ticket] = query
        self._send(ticket, query)

    def close(self, cancel_queue: bool = False) -> None:
        """Takes no more work, and ends once the rest is done."""
        if os.getpid() == self._pid:
            with self._lock:
                self._is_closing = True
                self._cancels_queue |= cancel_queue
            self._coordinator.interrupt()

    def abort(self, cause: BaseException | None = None) -> None:
        """Fails all work, and kills this machine's workers."""
        if os.getpid() == self._pid:
            with self._lock:
                self.broken = self.broken or cause or Error("it was interrupted", "Cancelled")
            if self.workers.done():
                self._coordinator.interrupt()

    def join(self) -> None:
        if os.getpid() != self._pid or threading.current_thread() is self._thread:
            return
        try:
            self._thread.join()
        except KeyboardInterrupt:
            self.abort()
            raise

    def _run(self, connect: Callable[[], int]) -> None:
        try:
            self._start(connect)
            while self._send_queued():
                self._receive()
            self._coordinator.close()
            while self._host and not self.broken and not self._host.drain(_SLICE_SECONDS):
                pass
        except BaseException as error:
            self.abort(error)
            if not self.workers.done():
                self.workers.set_exception(error)
        finally:
            self._end()

    def _start(self, connect: Callable[[], int]) -> None:
        while self._host and not self.broken and not self._host.wait_ready(_SLICE_SECONDS):
            pass
        workers = connect()
        self._max_out = 2 * workers
        self.workers.set_result(workers)

    def _send_queued(self) -> bool:
        """Returns whether there is more to wait for."""
        while self._cancels_queue and self._queue:
            self._queue.popleft().abandon(None)

        # Work stays in the queue until it is spent, so that `add` lets nothing overtake it.
        while self._queue and self._has_room() and not self.broken:
            work = self._queue[0]
            query = work.next_query()
            if query is None:
                with self._lock:
                    self._queue.remove(work)
            else:
                ticket = next(self._tickets)
                self._out[ticket] = query
                self._send(ticket, query)

        with self._lock:
            is_idle = not self._queue and not self._out
            return not self.broken and not (self._is_closing and is_idle)

    def _has_room(self) -> bool:
        return len(self._out) < (1 if self._postponed else self._max_out)

    def _send(self, ticket: int, query: Query) -> None:
        try:
            query.send(ticket)
        except BaseException as error:
            self._finish(ticket, error)
            self._coordinator.interrupt()
            if not isinstance(error, Exception):
                raise

    def _receive(self) -> None:
        for ticket, result in self._coordinator.collect():
            query = self._out.get(ticket)
            if query and _lacked_room(query, result) and id(query) not in self._postponed:
                with self._lock:
                    self._postponed.add(id(query))
                    self._queue.appendleft(Postponed(self._out.pop(ticket)))
            else:
                self._finish(ticket, result)

    def _finish(self, ticket: int, result: Result) -> None:
        query = self._out.pop(ticket, None)
        if query is None:
            return
        self._postponed.discard(id(query))
        try:
            more = query.finish(result)
        except InitializerFailed as failed:
            cause = failed.__cause__
            log = logging.getLogger("concurrent.futures")
            log.critical("Exception in initializer:", exc_info=cause)

            broken = BrokenProcessPool("the initializer failed, so the executor cannot be used")
            broken.__cause__ = cause
            self.abort(broken)
            query.finish(broken)
        else:
            if more is not None:
                self._queue.appendleft(more)

    def _end(self) -> None:
        self._coordinator.close()
        if self._host:
            self._host.kill()
        if self.broken:
            for ticket in list(self._out):
                self._finish(ticket, self.broken)
            while self._queue:
                self._queue.popleft().abandon(self.broken)
        _running.discard(self)


def _lacked_room(query: Query, result: Result) -> bool:
    """Whether a full store has kept all of a query from running."""
    is_full = isinstance(result, Error) and result.kind == "Full" and result.worker is None
    return is_full and query.is_one_task


@atexit.register
def _finish_all() -> None:
    """Lets submitted work end before the interpreter does, unless Ctrl-C is ending the program."""
    global _is_exiting
    _is_exiting = True
    is_interactive = hasattr(sys, "ps1")
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)

    # One that is still connecting has been given up.
    dispatchers = [dispatcher for dispatcher in list(_running) if dispatcher.workers.done()]
    for dispatcher in dispatchers:
        if is_interrupted and not is_interactive:
            dispatcher.abort()
        dispatcher.close()
    for dispatcher in dispatchers:
        dispatcher.join()
