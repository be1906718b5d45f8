"""Pickling a call, without pickling the same function for each.

A function that goes by value costs more than the rest of a round trip. Most depend on nothing that
can change unseen: only on modules, what those define, and short constants. Such a function's pickle
is used again while its parts are the same objects, and workers keep what they made of it.

That holds only if it is the call's one definition, since functions of one call share their globals.
"""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from . import _arrival, _native
from ._pickling import ATOMS, RequestPickler

# A longer constant is data, which should not be kept here.
_MAX_CONSTANT_BYTES = 1024


class _NotAlone(BaseException):
    """A call has a second definition."""


def dumps(owner: _native.Coordinator, call: object) -> tuple[bytes, set[_native.Shared]]:
    """Returns the pickle, and the broadcasts that it refers to."""
    pickler: RequestPickler = _ReusingPickler(owner)
    try:
        return pickler.dumps(call), pickler.needs
    except _NotAlone:
        pickler = RequestPickler(owner)
    return pickler.dumps(call), pickler.needs


class _CountingPickler(RequestPickler):
    definitions = 0

    def _filler(self, definition: FunctionType | type) -> Callable[..., None] | None:
        self.definitions += 1
        return super()._filler(definition)


class _ReusingPickler(_CountingPickler):
    _has_reused = False

    def reducer_override(self, value: Any) -> Any:
        if value is _arrival.function:
            return NotImplemented

        is_first = not self.definitions and not self._has_reused
        is_of_main = type(value) is FunctionType and value.__module__ == "__main__"
        if is_first and is_of_main and (pickled := _pickle_of(value, self._owner)):
            self._has_reused = True
            return _arrival.function, (pickled,)

        reduced = super().reducer_override(value)
        if self._has_reused and self.definitions:
            raise _NotAlone
        return reduced


@dataclass
class _Known:
    # All that its code may look up among the globals.
    names: list[str]
    parts: list[object]
    # A pickle names the submodules that had been imported by then.
    modules: int
    pickled: bytes | None

    def has(self, parts: list[object]) -> bool:
        is_alike = self.modules == len(sys.modules) and len(parts) == len(self.parts)
        return is_alike and all(map(operator.is_, parts, self.parts))


# By the addresses of their code, which their parts keep.
_known: dict[int, _Known] = {}


def _pickle_of(function: FunctionType, owner: _native.Coordinator) -> bytes | None:
    """Returns `None` for a function that has to be pickled each time."""
    if function.__closure__ or function.__kwdefaults__ or vars(function):
        return None

    known = _known.get(id(function.__code__))
    names = known.names if known else _names(function.__code__)
    parts = [function.__code__, function.__name__, function.__qualname__, function.__doc__]
    # A name that is no global gives the code, which no global is.
    parts += [function.__globals__.get(name, parts[0]) for name in names]
    parts += function.__defaults__ or ()

    if known and known.has(parts):
        return known.pickled
    if not all(map(_is_constant, parts)) or cloudpickle.list_registry_pickle_by_value():
        return None

    pickler = _CountingPickler(owner)
    pickled = pickler.dumps(function)
    is_alone = pickler.definitions == 1 and not pickler.needs
    known = _Known(names, parts, len(sys.modules), pickled if is_alone else None)
    if len(_known) >= _arrival.MAX_KEPT_FUNCTIONS:
        _known.clear()
    _known[id(function.__code__)] = known
    return known.pickled


def _names(code: CodeType) -> list[str]:
    inner = (_names(it) for it in code.co_consts if isinstance(it, CodeType))
    return list(set(code.co_names).union(*inner))


def _is_constant(value: object) -> bool:
    if type(value) in ATOMS:
        return sys.getsizeof(value) <= _MAX_CONSTANT_BYTES
    if isinstance(value, BuiltinFunctionType):
        # Otherwise it is a method, whose object travels with it.
        value = value.__self__
    if isinstance(value, ModuleType):
        return sys.modules.get(value.__name__) is value
    if isinstance(value, FunctionType | type):
        return value.__module__ != "__main__"
    return isinstance(value, CodeType)
