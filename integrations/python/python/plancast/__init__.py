"""A process pool that shares functions and data with its workers through shared memory.

>>> import plancast
>>> with plancast.Executor(max_workers=4) as executor:
...     list(executor.map(lambda n: n * n, range(4)))
[0, 1, 4, 9]
"""

from ._broadcast import Broadcast
from ._errors import Error, TimedOut, WorkerDied
from ._executor import Executor
from ._hosts import Credentials
from ._stages import Stage, Task
from ._store import Store

__all__ = [
    "Broadcast",
    "Credentials",
    "Error",
    "Executor",
    "Stage",
    "Store",
    "Task",
    "TimedOut",
    "WorkerDied",
]
