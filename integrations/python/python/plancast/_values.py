"""Values whose large buffers are read in place, by pickle protocol 5.

A value is a count, that many lengths, and that many parts: the pickle and then its buffers. Each
part starts at a multiple of 64, as Arrow recommends.
"""

import os
import pickle
import struct
import threading
import weakref
from typing import Any

from . import _native

_ALIGNMENT = 64

# The buffers in shared memory that Python can still reach.
_reachable: weakref.WeakSet[_native.Buffer] = weakref.WeakSet()
# Reentrant, since a finalizer that forks or reads may run under it.
_reachable_lock = threading.RLock()
# During a fork, a pipe that only the child will keep open, and what the child inherits.
_forking: list[tuple[int, int, list[_native.Buffer]]] = []


def lay_out(pickled: bytes, buffers: list[pickle.PickleBuffer]) -> list[bytes | memoryview]:
    """Returns the pieces that make a value when they are written end to end."""
    parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    header = struct.pack(f"<{1 + len(parts)}Q", len(parts), *map(len, parts))

    pieces: list[bytes | memoryview] = [header]
    end = len(header)
    for part in parts:
        padding = -end % _ALIGNMENT
        pieces += bytes(padding), part
        end += padding + len(part)
    return pieces


def load(buffer: _native.Buffer) -> Any:
    """Unpickles a value. Its arrays refer to `buffer`, and so keep it."""
    whole = memoryview(buffer)
    (count,) = struct.unpack_from("<Q", whole)

    parts = []
    end = 8 + 8 * count
    for length in struct.unpack_from(f"<{count}Q", whole, 8):
        start = end + -end % _ALIGNMENT
        end = start + length
        parts.append(whole[start:end])
    return pickle.loads(parts[0], buffers=parts[1:])


def load_shared(buffer: _native.Buffer) -> Any:
    """Like `load`, for a value in a store.

    A forked child inherits the arrays, but has no hold of its own on their memory. So this process
    keeps its hold until that child has ended or called exec.
    """
    with _reachable_lock:
        _reachable.add(buffer)
    return load(buffer)


def _before_fork() -> None:
    _reachable_lock.acquire()
    if _reachable:
        _forking.append((*os.pipe(), list(_reachable)))


def _after_fork_in_parent() -> None:
    try:
        if _forking:
            reading, writing, buffers = _forking.pop()
            os.close(writing)
            threading.Thread(target=_hold, args=(reading, buffers), daemon=True).start()
    finally:
        _reachable_lock.release()


def _after_fork_in_child() -> None:
    if _forking:
        os.close(_forking.pop()[0])
    # The parent holds these for the child's descendants too, which inherit the pipe.
    _reachable.clear()
    _reachable_lock.release()


def _hold(pipe: int, buffers: list[_native.Buffer]) -> None:
    os.read(pipe, 1)
    os.close(pipe)
    buffers.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
