"""The replies of the chunk that a worker is running, where they outlast its death.

Each worker has a file beside its host's store. During a chunk the file has that chunk's name, so
if the worker dies, the executor can have another fetch it. The file holds how many bytes are in
use, and then each reply after its length. A reply counts once that first number includes it.
"""

import contextlib
import mmap
import os
from pathlib import Path

# A chunk ends with the first reply that does not fit. Sending this much takes about as long as a
# round trip, and 64 workers need an eighth of the /dev/shm that Docker gives.
_FILE_BYTES = 128 << 10
_LENGTH_BYTES = 4


class Journal:
    def __init__(self, directory: Path, worker: int) -> None:
        self._directory = directory
        self._idle_path = self._path = directory / f"journal-{worker}"
        self._memory: mmap.mmap | None = None
        os.register_at_fork(after_in_child=self._disown)

    def begin(self, chunk: str) -> None:
        """Starts on a chunk. If there is no memory for the file, no reply will fit."""
        try:
            self._memory = self._memory or self._create()
            self._memory.seek(_LENGTH_BYTES)
            self._used[0] = _LENGTH_BYTES
            self._path = self._idle_path.rename(self._directory / chunk)
        except OSError:
            self._disown()

    def add(self, reply: bytes) -> bool:
        """Returns whether it fits."""
        memory = self._memory
        if memory is None or memory.tell() + _LENGTH_BYTES + len(reply) > _FILE_BYTES:
            return False
        memory.write(len(reply).to_bytes(_LENGTH_BYTES) + reply)
        self._used[0] = memory.tell()
        return True

    def end(self) -> None:
        """Call it once the task has been reported."""
        if self._path is not self._idle_path:
            # The file goes with the host, which may have ended meanwhile.
            with contextlib.suppress(FileNotFoundError):
                self._path.rename(self._idle_path)
            self._path = self._idle_path

    def salvage(self, chunk: str) -> list[bytes]:
        """Takes the replies that a worker of this host had when it died in `chunk`."""
        path = self._directory / chunk
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return []
        path.unlink()

        replies = []
        end, used = _LENGTH_BYTES, memoryview(data).cast("I")[0]
        while end < used:
            start = end + _LENGTH_BYTES
            end = start + int.from_bytes(data[end:start])
            replies.append(data[start:end])
        return replies

    def _disown(self) -> None:
        self._memory, self._path = None, self._idle_path

    def _create(self) -> mmap.mmap:
        with self._idle_path.open("w+b") as file:
            # Memory that is not reserved first is a SIGBUS when the file system is full.
            os.posix_fallocate(file.fileno(), 0, _FILE_BYTES)
            memory = mmap.mmap(file.fileno(), _FILE_BYTES)
        # One aligned store, which a kill cannot tear.
        self._used = memoryview(memory).cast("I")
        return memory
