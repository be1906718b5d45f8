"""What cloudpickle is taught, so that code written for `ProcessPoolExecutor` means the same."""

import functools
import io
import marshal
import multiprocessing.context
import multiprocessing.reduction
import multiprocessing.synchronize
import os
import pickle
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable
from concurrent.futures.process import _RemoteTraceback
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from . import _arrival, _native, _values
from ._broadcast import Broadcast

_CACHED_FUNCTION = type(functools.cache(len))
# cloudpickle adds nothing to these, and takes five times as long.
ATOMS = frozenset({type(None), bool, int, float, str, bytes})


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Makes any number of pickles, each of which stands alone."""

    def __init__(self, in_place: bool = False) -> None:
        """With `in_place`, large buffers stay out of the pickle. Call `pieces` then."""
        self._file = io.BytesIO()
        self._in_place = in_place
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._file, 5, self._buffers.append if in_place else None)

    def dumps(self, value: object) -> bytes:
        if type(value) in ATOMS:
            return pickle.dumps(value, 5)
        try:
            self.dump(value)
            return self._file.getvalue()
        finally:
            self._file.seek(0)
            self._file.truncate()
            self.clear_memo()

    def pieces(self, value: object) -> list[bytes | memoryview]:
        """Returns what `_values.load` reads."""
        return _values.lay_out(self.dumps(value), self._buffers)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, BaseException) and _has_own_arguments(kind):
            return _make_exception, (kind, value.args), vars(value)
        if kind is CodeType:
            # cloudpickle leaves out the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        if kind is _CACHED_FUNCTION and value.__module__ == "__main__":
            return _make_cached, (value.__wrapped__, value.cache_parameters())
        if self._in_place and kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            # NumPy would put these two kinds inside the pickle.
            if not value.flags.forc and not value.dtype.hasobject:
                return value.copy().__reduce_ex__(5)
            if value.dtype.kind in "mM":
                return kind.view, (value.view("i8"), value.dtype)

        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced

        # A function or class that goes by value is made empty, and then given its state.
        if isinstance(value, type):
            _arrival.known_classes.add(value)
        fill = self._filler(value)
        make, args, state, _, _, set_state = reduced
        return (make, args, (set_state, state), None, None, fill) if fill else reduced

    def _filler(self, definition: FunctionType | type) -> Callable[..., None] | None:
        """Returns what gives `definition` its state on arrival, unless cloudpickle does."""
        return _fill_if_new if isinstance(definition, type) else None


def _fill_if_new(kind: type, filling: _arrival.Filling) -> None:
    """A class that comes home with a result, a batch or a stored value must stay as it is."""
    if kind not in _arrival.known_classes:
        set_state, state = filling
        set_state(kind, state)
        _arrival.known_classes.add(kind)


def _has_own_arguments(kind: type[BaseException]) -> bool:
    """Pickle would call such a class with the arguments that it passed to its base."""
    return (
        isinstance(kind.__init__, FunctionType)
        and kind.__reduce__ is BaseException.__reduce__
        and kind.__reduce_ex__ is BaseException.__reduce_ex__
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
    )


def _make_exception(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind, *args)
    built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    built_in.__init__(error, *args)
    return error


def _make_cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


class _MainGlobals:
    """Stands for the globals of `__main__`, so that a worker knows them when they arrive."""

    def __reduce__(self) -> tuple[Any, ...]:
        main = vars(sys.modules["__main__"])
        names = ("__name__", "__package__", "__file__")
        return _arrival.main_globals, ({name: main[name] for name in names if name in main},)


class RequestPickler(Pickler):
    """Pickles for workers, and notes in `needs` the broadcasts that it meets."""

    def __init__(self, owner: _native.Coordinator, in_place: bool = False) -> None:
        super().__init__(in_place)
        self._owner = owner
        self.needs: set[_native.Shared] = set()
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _MainGlobals()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Broadcast and value._owner is self._owner:
            self.needs |= value._needs
            return _arrival.broadcast, (value._id,)
        return super().reducer_override(value)

    def _filler(self, definition: FunctionType | type) -> Callable[..., None] | None:
        is_global = definition.__module__ == "__main__" and definition.__qualname__.isidentifier()
        return _arrival.fill if is_global or isinstance(definition, type) else None


class ItemPickler(RequestPickler):
    """Pickles a map's items. They refer to `definitions`, which are pickled once for a chunk."""

    def __init__(self, owner: _native.Coordinator) -> None:
        super().__init__(owner)
        # The pickle of each function and class of `__main__`, by a number that the items have.
        self.definitions: dict[int, bytes] = {}
        # Keeps the numbers, which are addresses, from being used again.
        self._defined: list[object] = []

    def item(self, args: tuple[object, ...]) -> bytes:
        return pickle.dumps(args, 5) if ATOMS.issuperset(map(type, args)) else self.dumps(args)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type | FunctionType) or value.__module__ != "__main__":
            return super().reducer_override(value)

        if id(value) not in self.definitions:
            pickler = RequestPickler(self._owner)
            self.definitions[id(value)] = pickler.dumps(value)
            self._defined.append(value)
            self.needs |= pickler.needs
        return _arrival.definition, (id(value),)


class InitializerPickler(RequestPickler):
    """Also pickles the locks, queues and values of `multiprocessing`, for this machine's workers.

    To those objects, this is the `Popen` of a process that is being spawned.
    """

    def __init__(self, owner: _native.Coordinator) -> None:
        theirs = multiprocessing.reduction.ForkingPickler(io.BytesIO()).dispatch_table
        self.dispatch_table = ChainMap(cloudpickle.Pickler.dispatch_table, dict(theirs))
        super().__init__(owner)

    def dumps(self, value: object) -> bytes:
        multiprocessing.context.set_spawning_popen(self)
        try:
            return super().dumps(value)
        finally:
            multiprocessing.context.set_spawning_popen(None)

    def reducer_override(self, value: Any) -> Any:
        is_lock = isinstance(value, multiprocessing.synchronize.SemLock)
        if is_lock and value._semlock.name is None:
            raise TypeError(
                "a lock, queue or value of multiprocessing's fork context cannot reach workers,"
                " which are not forked; make it with multiprocessing.get_context('spawn')"
            )
        return super().reducer_override(value)

    def duplicate_for_child(self, descriptor: int) -> int:
        return descriptor

    def DupFd(self, descriptor: int) -> "_Descriptor":
        return _Descriptor(f"/proc/{os.getpid()}/fd/{descriptor}")


@dataclass
class _Descriptor:
    """A pipe or file that the executor's process has open."""

    path: str

    def detach(self) -> int:
        # The link's own permissions say how it was opened.
        modes = {0o400: os.O_RDONLY, 0o200: os.O_WRONLY, 0o600: os.O_RDWR}
        return os.open(self.path, modes[os.lstat(self.path).st_mode & 0o600])


class ReplyPickler(Pickler):
    """Pickles for the executor's process."""

    def reducer_override(self, value: Any) -> Any:
        # By value, a class would bring along all the globals that its methods use.
        is_from_main = isinstance(value, type) and value.__module__ == "__main__"
        if is_from_main and "<locals>" not in value.__qualname__:
            return _class_of_main, (value.__qualname__,)
        return super().reducer_override(value)

    def raised(self, error: BaseException, by_initializer: bool = False) -> bytes:
        """Returns the reply that stands for `error`. Call it while handling that."""
        try:
            pickled = self.dumps(error)
        except BaseException as unpicklable:
            # Its traceback includes the first error's.
            error = unpicklable
            pickled = self.dumps(pickle.PicklingError(f"cannot pickle an exception: {error}"))
        text = "".join(traceback.format_exception(error))
        return pickle.dumps(Raised(pickled, text, by_initializer))


def _class_of_main(name: str) -> object:
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


@dataclass
class Raised:
    """The reply of a call that raised."""

    pickled: bytes
    traceback: str
    by_initializer: bool

    def exception(self) -> BaseException:
        error: BaseException
        try:
            error = pickle.loads(self.pickled)
        except Exception as unreadable:
            error = unreadable
        # The same form as `ProcessPoolExecutor` gives.
        error.__cause__ = _RemoteTraceback(f'\n"""\n{self.traceback}"""')  # type: ignore[arg-type]
        return error
