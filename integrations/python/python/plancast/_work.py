"""What an executor has been asked to do, as requests to send and replies to deliver."""

import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol, TypeAlias

from . import _native
from ._pickling import Raised

Reply: TypeAlias = bytes | _native.Buffer
# A query's replies, or why there are none.
Result: TypeAlias = Sequence[Reply] | BaseException


class InitializerFailed(Exception):
    """A reply says so. The cause is what the initializer raised."""


class Query(Protocol):
    """One request."""

    @property
    def is_one_task(self) -> bool: ...

    def send(self, ticket: int) -> None: ...

    def finish(self, result: Result) -> "Work | None":
        """Delivers the result, and returns any work that has more to send because of it."""


class Work(Protocol):
    """A source of queries, which waits in the executor's queue."""

    def next_query(self) -> Query | None:
        """Returns the next one, which can then no longer be cancelled."""

    def abandon(self, error: BaseException | None) -> None:
        """Gives up what has not been sent. Without an error, it is cancelled."""


def load(reply: Reply) -> Any:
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

    def __init__(self, send: Callable[[int], None], is_one_task: bool) -> None:
        self.future: Future[Any] = Future()
        self.is_one_task = is_one_task
        self._send = send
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
        self._send(ticket)

    def finish(self, result: Result) -> None:
        # The arguments must be gone by the time that the result shows.
        self._send = lambda _: None
        try:
            if isinstance(result, BaseException):
                raise result
            values = [load(reply) for reply in result]
        except InitializerFailed:
            raise
        except BaseException as error:
            # A traceback through this frame would tie the error to its future in a cycle.
            self.future.set_exception(error.with_traceback(None))
        else:
            self.future.set_result(values[0] if self.is_one_task else values)
