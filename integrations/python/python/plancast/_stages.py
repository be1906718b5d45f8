"""Stages with a shuffle between them."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from . import _native, _values
from ._pickling import Pickler

T = TypeVar("T", covariant=True)


class Task:
    """One task of a stage, which is the first argument of the stage's function.

    `index` is its position among the stage's `count` tasks, and `attempt` counts from 0. It writes
    `partitions` partitions: one for each task of the stage that reads it.

    A batch is any value of up to 64 MiB, whose arrays and tables arrive read-only.
    """

    def __init__(self, task: _native.Task) -> None:
        self._task = task
        self.index, self.count, self.attempt, self.partitions = task.begin_stage()

    def write(self, partition: int, batch: object) -> None:
        """Sends `batch` to the reading task whose index is `partition`."""
        if self.partitions and not 0 <= partition < self.partitions:
            raise IndexError(f"there is no partition {partition}: the task has {self.partitions}")
        self._task.write(partition, Pickler(in_place=True).pieces(batch))

    def broadcast(self, batch: object) -> None:
        """Sends `batch` to every reading task. It is stored once."""
        self._task.write(None, Pickler(in_place=True).pieces(batch))


class Stage(Generic[T]):
    """`tasks` calls of `function(task, *args, **kwargs)`, for `Executor.run_stages`.

    An argument that is itself a stage runs first, and arrives as an iterator of the batches that
    it has written for this task.
    """

    def __init__(
        self, function: Callable[..., T], /, *args: object, tasks: int, **kwargs: object
    ) -> None:
        if not 0 < operator.index(tasks) < 1 << 32:
            raise ValueError(f"a stage cannot have {tasks} tasks")
        self._function = function
        self._args = args
        self._kwargs = kwargs
        self._tasks = tasks

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stage can only be run, or be an argument of another in its own right")


@dataclass
class _Input:
    """An argument that is the stage at this position."""

    position: int


@dataclass
class Step:
    """A stage whose arguments name other stages by their positions."""

    call: tuple[Callable[..., object], list[object], dict[str, object]]
    tasks: int
    inputs: list[int]


def flatten(last: Stage[object]) -> list[Step]:
    """Returns the stages that `last` needs and then itself, each after those that it reads."""
    stages = [last]
    seen = {last}
    for stage in stages:
        for argument in (*stage._args, *stage._kwargs.values()):
            if isinstance(argument, Stage):
                if argument in seen:
                    raise ValueError("a stage can be read only once; make one for each reader")
                seen.add(argument)
                stages.append(argument)
    inputs = {stage: _Input(position) for position, stage in enumerate(reversed(stages))}

    def replace(argument: object) -> object:
        return inputs[argument] if isinstance(argument, Stage) else argument

    steps = []
    for stage in inputs:
        args = [replace(argument) for argument in stage._args]
        kwargs = {name: replace(argument) for name, argument in stage._kwargs.items()}
        read = [it.position for it in (*args, *kwargs.values()) if isinstance(it, _Input)]
        steps.append(Step((stage._function, args, kwargs), stage._tasks, read))
    return steps


def run(
    task: _native.Task, function: Callable[..., object], args: list[object], kwargs: dict[str, Any]
) -> object:
    """Calls a stage's function, in a worker."""

    def replace(argument: object) -> object:
        return _batches(task.read(argument.position)) if isinstance(argument, _Input) else argument

    handle = Task(task)
    result = function(handle, *map(replace, args), **{k: replace(v) for k, v in kwargs.items()})
    if handle.partitions and result is not None:
        raise TypeError(
            f"a stage that another reads returned a {type(result).__name__}, which would be lost;"
            " pass it to task.write or task.broadcast"
        )
    return result


def _batches(batches: _native.Batches) -> Iterator[Any]:
    return map(_values.load, iter(batches.next, None))
