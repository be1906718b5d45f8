"""A worker process.

A request's header is the pickle of `(start, kind, shared)`. `start` is the id of what the executor
shares for its whole life: its initializer. The body is a pickle too, and `shared` is its id if it
is too long to come with the request. The kind is "call", "stage", a "chunk" of a map, or "salvage"
with the ticket of a chunk whose worker has died.
"""

import gc
import json
import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

from . import _native, _stages, _values
from ._arrival import Arrival, Session
from ._errors import Error
from ._hosts import SETTINGS_VARIABLE, Credentials
from ._journal import Journal
from ._pickling import ReplyPickler

# How often a worker looks for what it can let go of. One that has broadcasts and is busy looks
# sooner, since the next broadcast is much faster in the memory of the last.
_TIDY_SECONDS = 0.1
_BUSY_TIDY_SECONDS = 0.002
# A collection takes about as long as sharing this much.
_MAX_LINGERING_BYTES = 16 << 20
# A chunk of a map stops after this long, and the rest of it is dealt out again. That is some
# hundred times a round trip's cost, and too short to leave others idle.
_CHUNK_SECONDS = 0.05


class _InitializerFailed(Exception):
    """Holds the reply that says so."""


class _Worker:
    def __init__(self, inbox: _native.Inbox, calls_left: float) -> None:
        self._inbox = inbox
        self._journal = Journal(inbox.directory, inbox.worker)
        self._calls_left = calls_left
        # By the origins of their coordinators.
        self._sessions: dict[int, Session] = {}
        self._pickler = ReplyPickler()
        self._lingering_bytes = 0
        self._tidy_at = 0.0

    def serve(self) -> None:
        pid = os.getpid()
        while self._calls_left > 0:
            try:
                task = self._inbox.next(_TIDY_SECONDS)
            except Error as error:
                if error.kind == "Removed":
                    return
                raise

            if task is not None:
                self._run(task)
            if os.getpid() != pid:
                os._exit(0)  # A task has forked, and its child has returned.
            if task is None or time.monotonic() >= self._tidy_at:
                self._tidy(is_idle=task is None)

    def _run(self, task: _native.Task) -> None:
        end, kind = task.succeed, None
        try:
            header, body = task.request()
            start, kind, shared = pickle.loads(header)
            body = body if shared is None else task.shared(shared)
            if kind == "salvage":
                chunk = _chunk_name(task.origin, pickle.loads(body))
                reply = pickle.dumps(self._journal.salvage(chunk))
            else:
                reply = self._answer(task, self._session(task, start), kind, body)
        except BaseException as error:
            is_initializers = isinstance(error, _InitializerFailed)
            reply = error.args[0] if is_initializers else self._pickler.raised(error)
            # An exception is a call's result, but it must keep a stage's readers from starting.
            if kind == "stage":
                end = task.fail

        # What the task has printed comes before its result, and survives a kill.
        for stream in sys.stdout, sys.stderr:
            try:  # noqa: SIM105 (`suppress` takes ten times as long)
                stream.flush()
            except (AttributeError, OSError, ValueError):
                pass
        end(reply)
        if kind == "chunk":
            self._journal.end()

    def _answer(self, task: _native.Task, session: Session, kind: str, body: Any) -> bytes:
        with Arrival(task, session) as arrival:
            if kind == "chunk":
                function, arrival.pickled_definitions, items = pickle.loads(body)
                self._journal.begin(_chunk_name(task.origin, task.ticket))
                return self._run_chunk(arrival, arrival.broadcast(function), items)

            self._calls_left -= 1
            function, args, kwargs = arrival.loads(body)
            if kind == "stage":
                return self._pickler.dumps(_stages.run(task, function, args, kwargs))
            return self._pickler.dumps(function(*args, **kwargs))

    def _run_chunk(
        self, arrival: Arrival, function: Callable[..., Any], items: list[bytes]
    ) -> bytes:
        replies = []
        until = time.monotonic() + _CHUNK_SECONDS
        for item in items:
            try:
                reply = self._pickler.dumps(function(*arrival.loads(item)))
            except BaseException as error:
                reply = self._pickler.raised(error)
            replies.append(reply)

            self._calls_left -= 1
            if not self._journal.add(reply) or self._calls_left <= 0 or time.monotonic() > until:
                break
        return pickle.dumps(replies)

    def _session(self, task: _native.Task, start: int) -> Session:
        """Returns what is kept for the task's executor, whose first task runs the initializer."""
        if session := self._sessions.get(task.origin):
            return session

        session = Session(task.shared(start))
        try:
            with Arrival(task, session) as arrival:
                initializer, args = arrival.loads(_values.load(session.start))
                if initializer is not None:
                    initializer(*args)
                arrival.adopt()
        except BaseException as error:
            raise _InitializerFailed(self._pickler.raised(error, by_initializer=True)) from None
        self._sessions[task.origin] = session
        return session

    def _tidy(self, is_idle: bool) -> None:
        for origin, session in list(self._sessions.items()):
            if not session.start.is_kept():
                del self._sessions[origin]
                session.own.clear()
            self._lingering_bytes += session.forget_dropped()

        # A function and its globals make a cycle, which may be all that holds a broadcast. Python
        # would collect that only after many allocations, and never in an idle process.
        if self._lingering_bytes > (0 if is_idle else _MAX_LINGERING_BYTES):
            self._lingering_bytes = 0
            gc.collect()

        has_broadcasts = any(session.decoded for session in self._sessions.values())
        self._tidy_at = time.monotonic() + (_BUSY_TIDY_SECONDS if has_broadcasts else _TIDY_SECONDS)


def _chunk_name(origin: int, ticket: int) -> str:
    return f"chunk-{origin}-{ticket}"


def main() -> None:
    settings = json.loads(os.environ.pop(SETTINGS_VARIABLE))
    # A manager's proxies show this key to their server.
    multiprocessing.current_process().authkey = bytes.fromhex(settings["authkey"])

    credentials = settings["credentials"] and Credentials(**settings["credentials"])
    try:
        inbox = _native.Inbox(credentials)
    except Error as error:
        # The host has ended while this one was starting.
        if error.kind in ("NotFound", "Removed"):
            return
        raise
    _Worker(inbox, settings["max_calls"] or float("inf")).serve()
