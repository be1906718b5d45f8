"""An executor's way to its workers."""

import pickle
from collections.abc import Iterable
from typing import TypeAlias, TypeVar

from . import _native
from ._broadcast import Broadcast
from ._pickling import Pickler, RequestPickler

T = TypeVar("T")
# The header and the body that `_worker` reads, and the shared values that they refer to.
Request: TypeAlias = tuple[bytes, bytes, list[_native.Shared]]

# A longer body is shared, like a broadcast. A shorter one waits in the writer's own memory, which
# has room for 64 MiB of them.
MAX_INLINE_BYTES = 128 << 10


class Link:
    """A coordinator, and what all the requests of one executor have in common."""

    def __init__(self, coordinator: _native.Coordinator, initializer: RequestPickler, call: object):
        self.coordinator = coordinator
        # Workers unpickle the initializer apart, so that they can tell its failure from others.
        shared = coordinator.share(Pickler().pieces(initializer.dumps(call)))
        self._start = shared.id
        self._needs = {shared, *initializer.needs}
        # The arguments may own descriptors, which each new worker opens again.
        self._initializer_call = call

    def broadcast(self, value: T, in_place: bool) -> Broadcast[T]:
        pickler = RequestPickler(self.coordinator, in_place)
        shared = self.coordinator.share(pickler.pieces(value))
        return Broadcast(self.coordinator, shared, pickler.needs)

    def request(self, kind: str, body: bytes, needs: Iterable[_native.Shared] = ()) -> Request:
        all_needs = [*self._needs, *needs]
        # A stage's body is a part of its plan, which can have any length.
        if len(body) <= MAX_INLINE_BYTES or kind == "stage":
            return pickle.dumps((self._start, kind, None)), body, all_needs
        shared = self.coordinator.share([body])
        return pickle.dumps((self._start, kind, shared.id)), b"", [*all_needs, shared]
