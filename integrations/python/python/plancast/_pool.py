"""An executor's workers, once they have started or answered."""

import weakref
from collections.abc import Callable

from . import _hosts, _native
from ._dispatcher import Dispatcher
from ._hosts import Credentials, Path
from ._link import Link
from ._pickling import InitializerPickler, RequestPickler


class Pool:
    """Dropping it ends the workers, once their work is done.

    `start` is the initializer and its arguments.
    """

    def __init__(
        self,
        coordinator: _native.Coordinator,
        host: _native.Host | None,
        connect: Callable[[], int],
        start: object,
    ) -> None:
        self.dispatcher = Dispatcher(coordinator, host, connect)
        try:
            self.workers = self.dispatcher.workers.result()
            pickler = InitializerPickler(coordinator) if host else RequestPickler(coordinator)
            self.link = Link(coordinator, pickler, start)
        except BaseException:
            self.dispatcher.abort()
            raise
        weakref.finalize(self, self.dispatcher.close).atexit = False

    @staticmethod
    def local(workers: int, store_dir: Path, max_calls: int | None, start: object) -> "Pool":
        coordinator = _native.Coordinator(None)
        host = _hosts.start(workers, store_dir, max_calls)

        def connect() -> int:
            coordinator.add_host(host.address(), workers)
            return workers

        return Pool(coordinator, host, connect, start)

    @staticmethod
    def remote(addresses: list[str], credentials: Credentials | None, start: object) -> "Pool":
        coordinator = _native.Coordinator(credentials)

        def connect() -> int:
            counts = {address: _hosts.count_workers(coordinator, address) for address in addresses}
            for address, workers in counts.items():
                coordinator.add_host(address, workers)
            return sum(counts.values())

        return Pool(coordinator, None, connect, start)
