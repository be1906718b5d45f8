"""An executor's way to its workers."""

import pickle
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from . import _native
from ._broadcast import Broadcast
from ._errors import Error
from ._pickling import Pickler, RequestPickler

T = TypeVar("T")

# A longer request is shared, like a broadcast. A shorter one waits in the writer's own memory,
# which has room for 64 MiB of them.
MAX_INLINE_BYTES = 128 << 10
# Workers let go of a dropped broadcast within a tenth of a second, unless they are in a task.
_FULL_SECONDS = 1.0


class Link:
    """A coordinator, and what all the requests of one executor have in common."""

    def __init__(self, coordinator: _native.Coordinator, initializer: RequestPickler, call: object):
        self.coordinator = coordinator
        # Workers unpickle the initializer apart, so that they can tell its failure from others.
        shared = coordinator.share(Pickler().pieces(initializer.dumps(call)))
        self._start = shared.id()
        self._needs = {shared, *initializer.needs}
        # The arguments may own descriptors, which each new worker opens again.
        self._initializer_call = call

    def broadcast(self, value: T, in_place: bool) -> Broadcast[T]:
        pickler = RequestPickler(self.coordinator, in_place)
        pieces = pickler.pieces(value)
        shared = despite_full_store(lambda: self.coordinator.share(pieces))
        return Broadcast(self.coordinator, shared, pickler.needs)

    def request(self, kind: str, body: object) -> bytes:
        return pickle.dumps((self._start, kind, body))

    def needs(self, others: Iterable[_native.Shared]) -> list[_native.Shared]:
        return [*self._needs.union(others)]

    def send(
        self,
        call: Callable[[int, bytes, int], None],
        ticket: int,
        request: bytes,
        needs: Iterable[_native.Shared],
        attempts: int,
    ) -> list[_native.Shared]:
        """Passes a request to the coordinator, and returns what to keep until it ends."""
        all_needs = self.needs(needs)
        if len(request) > MAX_INLINE_BYTES:
            all_needs.append(self.coordinator.share([request]))
            request = self.request("shared", all_needs[-1].id())
        call(ticket, request, attempts)
        return all_needs


def despite_full_store(attempt: Callable[[], T]) -> T:
    """Repeats `attempt` for as long as workers may take to let go of what has been dropped."""
    until = time.monotonic() + _FULL_SECONDS
    while True:
        try:
            return attempt()
        except Error as error:
            if error.kind != "Full" or time.monotonic() > until:
                raise
        time.sleep(_FULL_SECONDS / 20)
