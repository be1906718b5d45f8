"""Unpickling in a worker: broadcasts, and the state of the executor's `__main__`.

A function or class of `__main__` travels by value, with a copy of its attributes and of the globals
that it uses. Those copies are its own, but for the names that belong to the worker: any that the
initializer uses, and any that a task has assigned. So `def init(): global model; model = load()`
works as in any process pool, and so does `Settings.model = load()`.
"""

import enum
import operator
import pickle
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeAlias

from . import _native, _values

Names: TypeAlias = dict[str, Any]
# What cloudpickle would call to give a new function or class its state, and that state.
Filling: TypeAlias = tuple[Callable[[Any, Any], object], object]

# The classes that this process has sent or received by value. cloudpickle gives the same class
# again when one of them arrives, and would overwrite its attributes.
known_classes: weakref.WeakSet[type] = weakref.WeakSet()

# More than a program calls by turns. It only bounds what generated code would leave behind.
MAX_KEPT_FUNCTIONS = 256


class _Namespace:
    """A copy of `__main__`'s globals, or the attributes of a function or class.

    `key` is what copies of the same namespace have in common. `filling` has a class's attributes as
    they arrived.
    """

    def __init__(
        self, owner: Names | FunctionType | type, key: Hashable, filling: Filling | None = None
    ) -> None:
        self.owner = owner
        self.names: Any = owner if isinstance(owner, dict) else vars(owner)
        self.key = key
        self.filling = filling

    def update(self, names: Names) -> None:
        if isinstance(self.owner, dict):
            self.owner.update(names)
        else:
            for name, value in names.items():
                setattr(self.owner, name, value)


@dataclass
class _Decoded:
    buffer: _native.Buffer
    value: Any
    namespaces: list[_Namespace]


class Session:
    """What a worker keeps for one executor."""

    def __init__(self, start: _native.Buffer) -> None:
        # What the executor shares for as long as it lives.
        self.start = start
        # The names that belong to the worker, by the keys of their namespaces.
        self.own: dict[Hashable, Names] = {}
        # Those that came with the initializer, which what it has made still refers to.
        self.namespaces: list[_Namespace] = []
        self.decoded: dict[int, _Decoded] = {}
        # Those that depend on nothing that changes, by their pickles.
        self.functions: dict[bytes, tuple[Any, list[_Namespace]]] = {}

    def forget_dropped(self) -> int:
        """Drops the broadcasts that the host has dropped, and returns how many bytes linger."""
        dropped = [id for id, decoded in self.decoded.items() if not decoded.buffer.is_kept()]
        buffers = [weakref.ref(self.decoded.pop(id).buffer) for id in dropped]
        return sum(memoryview(buffer() or b"").nbytes for buffer in buffers)


class Arrival:
    """The unpickling for one task. While it is entered, this module's functions use it."""

    def __init__(self, task: _native.Task, session: Session) -> None:
        self._task = task
        self._session = session
        # The namespaces that are still being filled.
        self._arriving: list[_Namespace] = []
        self._is_unpickling = False
        # Those that are in use, by their owners' addresses, each with what it held at first.
        self._in_use: dict[int, tuple[_Namespace, Names]] = {}
        self._broadcasts: set[int] = set()
        # The definitions of a map's chunk, pickled and then not.
        self.pickled_definitions: dict[int, bytes] = {}
        self._definitions: dict[int, object] = {}

    def __enter__(self) -> "Arrival":
        _current.append(self)
        if self._session.namespaces:
            self._use(self._session.namespaces)
        return self

    def __exit__(self, *_: object) -> None:
        _current.pop()
        for namespace, before in self._in_use.values():
            self._keep_assigned(namespace, before)

    def loads(self, pickled: bytes | _native.Buffer) -> Any:
        return self._unpickle(pickle.loads, pickled)[0]

    def broadcast(self, id: int) -> Any:
        decoded = self._session.decoded.get(id)
        if decoded is None:
            buffer = self._task.shared(id)
            decoded = _Decoded(buffer, *self._unpickle(_values.load_shared, buffer))
            self._session.decoded[id] = decoded
        elif id not in self._broadcasts:
            # Other requests may have overwritten its classes since.
            for namespace in decoded.namespaces:
                if namespace.filling:
                    self._fill(namespace.owner, namespace.filling)
            self._use(decoded.namespaces)
        self._broadcasts.add(id)

        # They also belong to any broadcast that this one is in.
        self._arriving += decoded.namespaces
        return decoded.value

    def function(self, pickled: bytes) -> Any:
        functions = self._session.functions
        kept = functions.get(pickled)
        if kept is None:
            if len(functions) >= MAX_KEPT_FUNCTIONS:
                functions.clear()
            kept = functions[pickled] = self._unpickle(pickle.loads, pickled)
        self._use(kept[1])
        return kept[0]

    def adopt(self) -> None:
        """Makes the worker's own all the data that has arrived, which tasks may change in place."""
        for namespace, _ in self._in_use.values():
            self._session.namespaces.append(namespace)
            # An enum's members cannot be assigned.
            if not isinstance(namespace.owner, enum.EnumType):
                data = {name: it for name, it in namespace.names.items() if _is_data(name, it)}
                self._session.own.setdefault(namespace.key, {}).update(data)

    def _unpickle(self, load: Callable[[Any], Any], source: object) -> tuple[Any, list[_Namespace]]:
        outer = self._arriving, self._is_unpickling
        namespaces: list[_Namespace] = []
        self._arriving, self._is_unpickling = namespaces, True
        try:
            value = load(source)
        finally:
            self._arriving, self._is_unpickling = outer
        if namespaces:
            self._use(namespaces)
        return value, namespaces

    def _fill(self, definition: object, filling: Filling) -> None:
        # The task has not assigned what this does.
        if used := self._in_use.pop(id(definition), None):
            self._keep_assigned(*used)
        set_state, state = filling
        set_state(definition, state)

    def _use(self, namespaces: list[_Namespace]) -> None:
        for namespace in namespaces:
            if id(namespace.owner) not in self._in_use:
                if own := self._session.own.get(namespace.key):
                    namespace.update(own)
                self._in_use[id(namespace.owner)] = namespace, namespace.names.copy()

    def _keep_assigned(self, namespace: _Namespace, before: Names) -> None:
        # A copy, since a thread that the task has left running may assign more.
        now = namespace.names.copy()
        if now.keys() == before.keys() and all(map(operator.is_, now.values(), before.values())):
            return

        for name, value in now.items():
            if name not in before or value is not before[name]:
                self._session.own.setdefault(namespace.key, {})[name] = value
                # They would keep what the name held before.
                self._session.functions.clear()


def _is_data(name: str, value: object) -> bool:
    is_definition = isinstance(value, type) or hasattr(type(value), "__get__")
    return not is_definition and not name.startswith("__")


_current: list[Arrival] = []


def is_unpickling() -> bool:
    """Whether this is a worker that has been made to import the module that is now running."""
    return bool(_current) and _current[-1]._is_unpickling


def main_globals(names: Names) -> Names:
    _current[-1]._arriving.append(_Namespace(names, key=None))
    return names


def fill(definition: FunctionType | type, filling: Filling) -> None:
    arrival = _current[-1]
    arrival._fill(definition, filling)
    if isinstance(definition, type):
        known_classes.add(definition)
        arrival._arriving.append(_Namespace(definition, definition, filling))
    else:
        arrival._arriving.append(_Namespace(definition, definition.__qualname__))


def broadcast(id: int) -> object:
    return _current[-1].broadcast(id)


def function(pickled: bytes) -> object:
    return _current[-1].function(pickled)


def definition(number: int) -> object:
    arrival = _current[-1]
    if number not in arrival._definitions:
        arrival._definitions[number] = arrival.loads(arrival.pickled_definitions[number])
    return arrival._definitions[number]
