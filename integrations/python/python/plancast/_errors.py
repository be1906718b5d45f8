"""The package's exceptions."""

from concurrent.futures.process import BrokenProcessPool


class Error(Exception):
    """A failure of plancast, as opposed to one of your function.

    `kind` names the cause, such as "Full", "Denied", "Unreachable" or "Cancelled". `host` is the
    address of the host where it happened, and `worker` the one that had taken the task, if any.
    """

    def __init__(
        self, message: str, kind: str = "Failed", host: str | None = None, worker: int | None = None
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.host = host
        self.worker = worker


class WorkerDied(Error, BrokenProcessPool):
    """A task's worker died. Unlike a `ProcessPoolExecutor`, the executor goes on."""


class TimedOut(Error, TimeoutError):
    """A wait ran out of time."""


def from_library(message: str, kind: str, host: str | None, worker: int | None) -> Error:
    """Makes the exception for an error of the Rust library, which calls this."""
    if kind == "Full":
        message += (
            "\nIf /dev/shm is too small, enlarge it (Docker: --shm-size), or use another file"
            " system: give an executor a store_dir, or a Store a path. An executor that runs out of"
            " entries has tasks that keep too many broadcasts."
        )
    make = {"WorkerDied": WorkerDied, "TimedOut": TimedOut}.get(kind, Error)
    return make(message, kind, host, worker)


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not hasattr(count, "__index__"):
            raise TypeError(f"{name} must be an integer")
        if count is not None and count < 1:
            raise ValueError(f"{name} must be greater than 0")
