"""What an executor has been asked to do, as requests to send and replies to deliver."""

import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

from . import _native
from ._broadcast import Broadcast
from ._link import MAX_INLINE_BYTES, Link
from ._pickling import ItemPickler, Raised

Reply: TypeAlias = bytes | _native.Buffer
# A query's replies, or why there are none.
Result: TypeAlias = list[Reply] | BaseException

# Beyond this, a longer chunk saves under a tenth of a microsecond for each item.
_MAX_CHUNK_ITEMS = 4096


class InitializerFailed(Exception):
    """A reply says so. The cause is what the initializer raised."""


class Query(Protocol):
    """One request."""

    def send(self, ticket: int) -> None: ...

    def finish(self, result: Result) -> "Work | None":
        """Delivers the result, and returns any work that has more to send because of it."""


class Work(Protocol):
    """A source of queries, which waits in the executor's queue."""

    def next_query(self) -> Query | None:
        """Returns the next one, which can then no longer be cancelled."""

    def abandon(self, error: BaseException | None) -> None:
        """Gives up what has not been sent. Without an error, it is cancelled."""


def _load(reply: Reply) -> Any:
    value = pickle.loads(reply)
    if type(value) is not Raised:
        return value
    if value.by_initializer:
        raise InitializerFailed from value.exception()
    raise value.exception()


class Postponed:
    """A query that found no room in the store, and waits to be sent again."""

    def __init__(self, query: Query) -> None:
        self._query: Query | None = query

    def next_query(self) -> Query | None:
        query, self._query = self._query, None
        return query

    def abandon(self, error: BaseException | None) -> None:
        if query := self.next_query():
            query.finish(error or CancelledError())


class Call:
    """One query, whose result is a future's."""

    def __init__(self, send: Callable[[int], object], is_list: bool) -> None:
        self.future: Future[Any] = Future()
        self._send = send
        self._is_list = is_list
        self._is_taken = False

    def next_query(self) -> Query | None:
        if self._is_taken:
            return None
        self._is_taken = True
        return self if self.future.set_running_or_notify_cancel() else None

    def abandon(self, error: BaseException | None) -> None:
        if error is None:
            self.future.cancel()
        if self.next_query() and error is not None:
            self.future.set_exception(error)

    def send(self, ticket: int) -> None:
        self._needs = self._send(ticket)
        del self._send

    def finish(self, result: Result) -> None:
        self._needs = None
        try:
            if isinstance(result, BaseException):
                raise result
            values = [_load(reply) for reply in result]
        except InitializerFailed:
            raise
        except BaseException as error:
            # A traceback through this frame would tie the error to its future in a cycle.
            self.future.set_exception(error.with_traceback(None))
        else:
            self.future.set_result(values if self._is_list else values[0])


class Map:
    """A map, which goes out in chunks.

    Chunks grow while workers finish them. A worker that finds one too long stops early, and the
    rest is dealt out again in pieces of the length that it managed. Each item and each result is a
    pickle of its own, so that chunks change neither what a call sees nor where a failure shows.

    `results` may run in any thread, and all else runs in the dispatcher's.
    """

    def __init__(
        self,
        link: Link,
        function: Broadcast[object],
        items: deque[tuple[object, ...]],
        workers: int,
        attempts: int,
    ) -> None:
        self._link = link
        self._function: Broadcast[object] | None = function
        self._workers = workers
        self._attempts = attempts
        self._count = len(items)
        self._items = items
        self._returned: deque[_Chunk] = deque()
        self._chunk_items = 1
        self._is_wanted = True

        # The replies of each chunk, by the position of its first item.
        self._done: dict[int, Result] = {}
        self._changed = threading.Condition()

    def next_query(self) -> Query | None:
        if not self._is_wanted:
            self.abandon(None)
        if self._returned:
            return self._returned.popleft()
        if self._function is None or not self._items:
            # From here on, only chunks keep the function on the hosts.
            self._function = None
            return None

        # Towards the end, chunks shrink so that the workers finish together.
        length = min(self._chunk_items, 1 + len(self._items) // (2 * self._workers))
        position = self._count - len(self._items)
        pickler = ItemPickler(self._link.coordinator)
        items: list[bytes] = []
        size = 0
        while len(items) < length and size < MAX_INLINE_BYTES // 2:
            item = self._items.popleft()
            try:
                items.append(pickler.dumps(item))
            except BaseException as error:
                self._deliver(position + len(items), error)
                if items:
                    break
                position, length = position + 1, min(length, len(self._items))
            else:
                size += len(items[-1])

        needs = pickler.needs | self._function._needs
        chunk = _Chunk(self, position, self._function._id, pickler.definitions, items, needs)
        return chunk if items else self.next_query()

    def abandon(self, error: BaseException | None) -> None:
        positions = [chunk.position for chunk in self._returned]
        if self._items:
            positions.append(self._count - len(self._items))
        self._returned.clear()
        self._items.clear()
        self._function = None
        for position in positions:
            self._deliver(position, error or CancelledError())

    def results(self, until: float | None) -> Iterator[Any]:
        position = 0
        try:
            while position < self._count:
                replies = deque(self._await_chunk(position, until))
                position += len(replies)
                while replies:
                    yield _load(replies.popleft())
        finally:
            self._is_wanted = False

    def _await_chunk(self, position: int, until: float | None) -> list[Reply]:
        timeout = None if until is None else until - time.monotonic()
        with self._changed:
            if not self._changed.wait_for(lambda: position in self._done, timeout):
                raise TimeoutError
            result = self._done.pop(position)
        if isinstance(result, BaseException):
            raise result
        return result

    def _deliver(self, position: int, result: Result) -> None:
        with self._changed:
            self._done[position] = result
            self._changed.notify()

    def _finish(self, chunk: "_Chunk", result: Result) -> Work | None:
        try:
            if isinstance(result, BaseException):
                raise result
            replies = _load(result[0])
        except InitializerFailed:
            raise
        except BaseException as error:
            self._deliver(chunk.position, error)
            return None
        self._deliver(chunk.position, replies)

        done = len(replies)
        if done == len(chunk.items):
            self._chunk_items = min(max(self._chunk_items, 4 * done), _MAX_CHUNK_ITEMS)
            return None
        self._chunk_items = done
        for start in range(done, len(chunk.items), done):
            items = chunk.items[start : start + done]
            self._returned.append(replace(chunk, position=chunk.position + start, items=items))
        return self


@dataclass
class _Chunk:
    map: Map
    position: int
    function: int
    definitions: dict[int, bytes]
    items: list[bytes]
    needs: set[_native.Shared]

    def send(self, ticket: int) -> None:
        link = self.map._link
        request = link.request("chunk", (self.function, self.definitions, self.items))
        self._needs = link.send(
            link.coordinator.call, ticket, request, self.needs, self.map._attempts
        )

    def finish(self, result: Result) -> Work | None:
        return self.map._finish(self, result)
