"""Unpickling in a worker: broadcasts, and the globals of the executor's `__main__`.

A function of `__main__` travels by value, with a copy of the globals that it uses. Those copies are
its own, but for the names that belong to the worker: any that the initializer uses, and any that a
task has assigned. So `def init(): global model; model = load()` works as in any process pool.
"""

import gc
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from . import _native, _values

Globals = dict[str, Any]


@dataclass
class _Decoded:
    buffer: _native.Buffer
    value: Any
    # The copies of `__main__`'s globals that came with the value.
    copies: list[Globals]


class Session:
    """What a worker keeps for one executor."""

    def __init__(self, start: _native.Buffer) -> None:
        # What the executor shares for as long as it lives.
        self.start = start
        self.own_globals: Globals = {}
        self.decoded: dict[int, _Decoded] = {}

    def forget_dropped(self) -> None:
        """Lets go of the broadcasts whose handles are gone."""
        dropped = [id for id, decoded in self.decoded.items() if not decoded.buffer.is_kept()]
        buffers = [weakref.ref(self.decoded.pop(id).buffer) for id in dropped]
        # A function and its globals make a cycle, and an idle process would never collect it.
        if any(buffer() is not None for buffer in buffers):
            gc.collect()


class Arrival:
    """The unpickling for one task. While it is entered, this module's functions use it."""

    def __init__(self, task: _native.Task, session: Session) -> None:
        self._task = task
        self._session = session
        # Copies of the globals that are still being filled.
        self._arriving: list[Globals] = []
        # Those that are in use, by their addresses, each with what it held at first.
        self._in_use: dict[int, tuple[Globals, Globals]] = {}
        # The definitions of a map's chunk, pickled and then not.
        self.pickled_definitions: dict[int, bytes] = {}
        self._definitions: dict[int, object] = {}

    def __enter__(self) -> "Arrival":
        _current.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.pop()
        for now, before in self._in_use.values():
            assigned = (name for name in now if name not in before or now[name] is not before[name])
            self._session.own_globals.update({name: now[name] for name in assigned})

    def loads(self, pickled: bytes) -> Any:
        return self._unpickle(pickle.loads, pickled)[0]

    def broadcast(self, id: int) -> Any:
        decoded = self._session.decoded.get(id)
        if decoded is None:
            buffer = self._task.shared(id)
            decoded = _Decoded(buffer, *self._unpickle(_values.load_shared, buffer))
            self._session.decoded[id] = decoded
        self._use(decoded.copies)
        return decoded.value

    def adopt_globals(self) -> None:
        """Makes the worker's own all the data that has arrived, which tasks may change in place."""
        for names, _ in self._in_use.values():
            for name, value in names.items():
                if not isinstance(value, FunctionType | type):
                    self._session.own_globals[name] = value

    def _unpickle(self, load: Callable[[Any], Any], source: object) -> tuple[Any, list[Globals]]:
        outer, self._arriving = self._arriving, []
        try:
            value = load(source)
        finally:
            copies, self._arriving = self._arriving, outer
        self._use(copies)
        return value, copies

    def _use(self, copies: list[Globals]) -> None:
        for names in copies:
            if id(names) not in self._in_use:
                names.update(self._session.own_globals)
                self._in_use[id(names)] = names, dict(names)


_current: list[Arrival] = []


def main_globals(names: Globals) -> Globals:
    _current[-1]._arriving.append(names)
    return names


def broadcast(id: int) -> object:
    return _current[-1].broadcast(id)


def definition(number: int) -> object:
    arrival = _current[-1]
    if number not in arrival._definitions:
        arrival._definitions[number] = arrival.loads(arrival.pickled_definitions[number])
    return arrival._definitions[number]
