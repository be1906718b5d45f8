import os
from collections import Counter

import numpy as np
import pytest
from support import die, tally

import plancast
from plancast import Stage


def deal(task, count):
    numbers = np.arange(task.index, count, task.count)
    for partition in range(task.partitions):
        task.write(partition, numbers[numbers % task.partitions == partition])


def total(task, batches):
    return sum(int(batch.sum()) for batch in batches)


def test_each_task_reads_its_own_partition_of_every_producer(executor):
    sums = executor.run_stages(Stage(total, Stage(deal, 100_000, tasks=5), tasks=7)).result()
    assert sums == [sum(range(partition, 100_000, 7)) for partition in range(7)]


def test_batches_can_be_kept_broadcast_and_passed_through_several_stages(executor):
    def words(task, text):
        task.broadcast(text.split())

    def count(task, numbers, *, lists):
        kept = list(numbers)
        assert not any(batch.flags.writeable for batch in kept)
        task.write(0, Counter({word: total(task, kept) for batch in lists for word in batch}))

    text = Stage(words, executor.broadcast("a b"), tasks=1)
    counts = Stage(count, Stage(deal, 1000, tasks=3), lists=text, tasks=4)
    last = Stage(lambda _, parts: sum(parts, Counter()), counts, tasks=1)
    assert executor.run_stages(last).result() == [{"a": 499_500, "b": 499_500}]


def test_killed_producers_and_consumers_run_again(executor):
    def dying(function):
        def run(task, argument):
            result = function(task, argument)
            if (task.index, task.attempt) == (1, 0):
                die()
            return result

        return run

    last = Stage(dying(total), Stage(dying(deal), 1000, tasks=3), tasks=2)
    assert sum(executor.run_stages(last).result()) == 499_500
    assert isinstance(executor.run_stages(last, attempts=1).exception(), plancast.WorkerDied)


def test_an_exception_ends_the_run_and_is_not_tried_again(executor, tmp_path):
    def fail(task):
        tally(tmp_path / "tries")
        raise KeyError("no such column")

    error = executor.run_stages(Stage(total, Stage(fail, tasks=1), tasks=2)).exception()
    assert repr(error) == "KeyError('no such column')"
    assert (tmp_path / "tries").read_text() == "."


@pytest.mark.parametrize(
    ("producer", "message"),
    [
        (lambda task: task.write(2, "rows"), "no partition 2"),
        (lambda task: task.write(-1, "rows"), "no partition -1"),
        (lambda task: "rows", "would be lost"),
        (lambda task: (yield "rows"), "would be lost"),
        (lambda task: task.write(0, os.urandom(1 << 20) * 65), "batch"),
    ],
)
def test_rows_that_would_go_nowhere_are_an_error(executor, producer, message):
    future = executor.run_stages(Stage(total, Stage(producer, tasks=1), tasks=2))
    assert message in str(future.exception())


def test_a_graph_that_is_not_a_tree_is_refused(executor):
    scan = Stage(deal, 10, tasks=1)
    with pytest.raises(ValueError, match="only once"):
        executor.run_stages(Stage(total, scan, scan, tasks=1))
    assert "argument" in str(executor.run_stages(Stage(total, [scan], tasks=1)).exception())
