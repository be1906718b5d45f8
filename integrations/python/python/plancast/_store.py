"""A store on its own, for processes that the user already has."""

import contextlib
import hashlib
import os
import struct
from collections.abc import Iterator
from typing import Any, Self

from . import _native, _values
from ._errors import Error, check_counts
from ._hosts import Path
from ._pickling import Pickler

# Handles whose values would go if they were collected. Only `close` is meant to do that.
_lending: set["Store"] = set()


class Store:
    """Values in this machine's shared memory, which its user's processes publish and wait for.

    `name` stands for `/dev/shm/plancast.NAME`, or is a path if it has a slash. The store is created
    if there is none, and lasts until `remove` or a reboot. Other processes get it by its name, by
    pickle, or by fork. Any of them may be killed at any moment.

    A new store reserves `size` bytes, and borrows more for large values. At the default of 32 MiB
    it has 4,864 `entries`, each for one key, and 1,152 `slots`, of which a handle takes two.
    """

    def __init__(
        self,
        name: Path,
        *,
        create: bool = True,
        size: int | None = None,
        entries: int | None = None,
        slots: int | None = None,
    ) -> None:
        check_counts(size=size, entries=entries, slots=slots)
        limits = size, entries, slots
        text = os.fspath(name)
        self.name = os.path.abspath(text) if "/" in text else text
        self._attached: _native.Store | None = _native.Store(self.name, create, limits)
        self._pid = os.getpid()

    def publish(self, key: str, value: object, *, readers: int | None = None) -> None:
        """Stores `value`, and wakes those who wait for it. A key is used once.

        The value stays for so many `readers`, for up to ten minutes. Without a number, it stays for
        any until it is cancelled, or this handle is closed, or its process ends.
        """
        check_counts(readers=readers)
        with _naming(key) as numbers:
            self._attachment().publish(numbers, Pickler(in_place=True).pieces(value), readers)
        if readers is None:
            _lending.add(self)

    def wait(self, key: str, timeout: float | None = None) -> Any:
        """Returns a key's value, once it is published. Its arrays are read-only, and in place.

        It raises `TimedOut`, or an `Error` if the value has been cancelled or is gone.
        """
        with _naming(key) as numbers:
            buffer = self._attachment().wait(numbers, timeout)
        return _values.load_shared(buffer)

    def cancel(self, key: str, reason: str = "no reason was given") -> None:
        """Makes waits for `key` fail, before or after its publish. What was read stays valid."""
        with _naming(key) as numbers:
            self._attachment().cancel(numbers, reason)

    def close(self) -> None:
        """Lets go of the store. What was read stays valid."""
        self._attached = None
        _lending.discard(self)

    def remove(self) -> None:
        """Removes the store for everyone, and closes this handle. What was read stays valid."""
        self.close()
        _native.Store.remove(self.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, (self.name,)

    def _attachment(self) -> _native.Store:
        if self._attached is None:
            raise ValueError("the store has been closed")
        if self._pid != os.getpid():
            self._attached = _native.Store(self.name, False, (None, None, None))
            self._pid = os.getpid()
        return self._attached


def _open(name: str) -> Store:
    return Store(name, create=False)


@contextlib.contextmanager
def _naming(key: str) -> Iterator[tuple[int, int, int, int]]:
    """Gives the numbers by which the library knows `key`, and puts it for them in errors."""
    if not isinstance(key, str):
        raise TypeError(f"a key is a str, not {type(key).__name__}")
    numbers = struct.unpack_from("<3QI", hashlib.sha256(key.encode()).digest())
    try:
        yield numbers
    except Error as error:
        error.args = (str(error).replace(".".join(map(str, numbers)), repr(key)),)
        raise
