"""A map, which goes out in chunks.

Chunks grow while workers finish them. A worker that finds one too long stops early, and the rest is
dealt out again in pieces of the length that it managed. Each item and each result is a pickle of
its own, so that chunks change neither what a call sees nor where a failure shows. That holds for a
worker's death too: its journal has the replies before the call that it died in.
"""

import pickle
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any

from . import _native
from ._broadcast import Broadcast
from ._errors import Error, WorkerDied
from ._link import MAX_INLINE_BYTES, Link
from ._pickling import ItemPickler
from ._work import InitializerFailed, Query, Reply, Result, Work, load

# Beyond this, a longer chunk saves under a tenth of a microsecond for each item.
_MAX_CHUNK_ITEMS = 4096
# All the broadcasts of a chunk must be in a store at once, so items bring in few.
_MAX_CHUNK_BROADCASTS = 4
# The kinds of error that leave it unknown which of a chunk's calls have run.
_LOSSES = ("WorkerDied", "WriterDied", "Unreachable")


class Map:
    """`results` may run in any thread, and all else runs in the dispatcher's."""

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

        while self._function is not None and self._items:
            chunk = self._next_chunk(self._function)
            if chunk.items:
                return chunk
        # From here on, only chunks keep the function on the hosts.
        self._function = None
        return None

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
                    yield load(replies.popleft())
        finally:
            self._is_wanted = False

    def _next_chunk(self, function: Broadcast[object]) -> "_Chunk":
        """The chunk ends before an item that cannot be pickled, and so may be empty."""
        # Towards the end, chunks shrink so that the workers finish together.
        length = min(self._chunk_items, 1 + len(self._items) // (2 * self._workers))
        position = self._count - len(self._items)
        pickler = ItemPickler(self._link.coordinator)
        items: list[bytes] = []
        size = 0
        try:
            while len(items) < length and size < MAX_INLINE_BYTES // 2:
                item = pickler.item(self._items.popleft())
                items.append(item)
                size += len(item)
                if len(pickler.needs) > _MAX_CHUNK_BROADCASTS:
                    break
        except BaseException as error:
            self._deliver(position + len(items), error)

        needs = pickler.needs | function._needs
        definitions = pickler.definitions
        return _Chunk(self, position, function._id, definitions, items, needs, self._attempts)

    def _await_chunk(self, position: int, until: float | None) -> Sequence[Reply]:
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
            replies = load(result[0])
        except InitializerFailed:
            raise
        except BaseException as error:
            self._fail(chunk, error)
        else:
            self._take(chunk, replies)
        return self if self._returned else None

    def _fail(self, chunk: "_Chunk", error: BaseException) -> None:
        if isinstance(error, WorkerDied) and len(chunk.items) > 1 and not chunk.death:
            self._returned.appendleft(replace(chunk, death=error))
        elif isinstance(error, Error) and error.kind in _LOSSES and chunk.attempts > 1:
            self._returned.appendleft(replace(chunk, death=None, attempts=chunk.attempts - 1))
        else:
            self._deliver(chunk.position, error)

    def _take(self, chunk: "_Chunk", replies: list[Reply]) -> None:
        """Delivers a chunk's first replies, and deals out the calls that have not begun."""
        done = len(replies)
        if replies:
            self._deliver(chunk.position, replies)

        if done == len(chunk.items):
            self._chunk_items = min(max(self._chunk_items, 4 * done), _MAX_CHUNK_ITEMS)
            return
        if chunk.death:
            self._fail(chunk.part(done, 1), chunk.death)
            done += 1

        self._chunk_items = done
        self._returned.extend(chunk.part(at, done) for at in range(done, len(chunk.items), done))


@dataclass
class _Chunk:
    map: Map
    position: int
    function: int
    definitions: dict[int, bytes]
    items: list[bytes]
    needs: set[_native.Shared]
    # How many each of its calls has left. The library would repeat those that had finished.
    attempts: int
    # The last that it was sent with.
    ticket: int = 0
    # If its worker has died, what it asks for is only that worker's journal.
    death: WorkerDied | None = None
    is_one_task = True

    def part(self, start: int, length: int) -> "_Chunk":
        items = self.items[start : start + length]
        return replace(self, position=self.position + start, items=items, death=None)

    def send(self, ticket: int) -> None:
        link = self.map._link
        if self.death:
            request = link.request("salvage", pickle.dumps(self.ticket))
            link.coordinator.call_on(ticket, request, self.death.host or "")
        else:
            self.ticket = ticket
            body = pickle.dumps((self.function, self.definitions, self.items))
            link.coordinator.call(ticket, link.request("chunk", body, self.needs), 1)

    def finish(self, result: Result) -> Work | None:
        return self.map._finish(self, result)
