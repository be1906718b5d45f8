"""Keeps arrays in a store valid in a forked child.

A child has no hold on their memory, and may outlive its parent's. So a process that is about to
fork replaces that memory with a copy, once, which it then shares with all its children.
"""

import os
import threading
import weakref

from . import _native

# Those that Python can still reach, and that are still the store's memory.
_shared: weakref.WeakSet[_native.AliasBuffer] = weakref.WeakSet()
# Held across a fork. It is reentrant, since a finalizer that forks or reads may run under it.
_lock = threading.RLock()


def alias(buffer: _native.Buffer) -> _native.AliasBuffer:
    """Returns the same bytes, for arrays to refer to."""
    with _lock:
        made = _native.AliasBuffer(buffer)
        _shared.add(made)
    return made


def _before_fork() -> None:
    _lock.acquire()
    while buffer := next(iter(_shared), None):
        buffer.make_private()
        _shared.discard(buffer)


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()

    # Python prints an error in copying, such as a lack of memory, and forks all the same. A crash
    # is then better than another value's bytes.
    while _shared:
        _shared.pop().revoke()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _lock.release(),
    after_in_child=_after_fork_in_child,
)
