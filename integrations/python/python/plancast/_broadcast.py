"""The handle of a value that each host gets once."""

from typing import Generic, NoReturn, TypeVar

from . import _native

T = TypeVar("T", covariant=True)


class Broadcast(Generic[T]):
    """What `Executor.broadcast` gives. Wherever a task refers to it, it arrives as the value.

    The memory goes when this handle, the tasks that use it, and whatever workers have kept of it
    are gone.
    """

    def __init__(
        self, owner: _native.Coordinator, shared: _native.Shared, inner: set[_native.Shared]
    ) -> None:
        self._owner = owner
        self._id = shared.id
        # What a task needs in order to read it: itself, and the broadcasts within it.
        self._needs = {shared, *inner}

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Broadcast can only be passed to tasks of the executor that made it")
