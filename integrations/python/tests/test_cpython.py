"""CPython's own tests of `ProcessPoolExecutor`, from where they are installed, on this executor.

Debian has them in libpython3.X-testsuite. Each that does not apply must fail, so that the list
cannot grow stale.
"""

import concurrent.futures
import importlib
import os
import pkgutil
import unittest

import pytest

import plancast

PRIVATE = "it reads private attributes of ProcessPoolExecutor"
OWN_FUTURE = "it expects a broken pool, where here the future gets the unpickling error itself"
DOES_NOT_APPLY = {
    "test_killed_child": f"{PRIVATE}, and expects one kill to break the pool",
    "test_idle_process_reuse_one": f"{PRIVATE}, and expects workers to start on demand",
    "test_idle_process_reuse_multiple": f"{PRIVATE}, and expects workers to start on demand",
    "test_saturation": f"{PRIVATE}, and expects workers to start on demand",
    "test_processes_terminate": f"{PRIVATE}, and expects workers to start on demand",
    "test_context_manager_shutdown": PRIVATE,
    "test_del_shutdown": PRIVATE,
    "test_shutdown_no_wait": PRIVATE,
    "test_shutdown_deadlock_pickle": PRIVATE,
    "test_max_tasks_per_child": PRIVATE,
    "test_max_tasks_per_child_defaults_to_spawn_context": PRIVATE,
    "test_python_finalization_error": "it fails the second thread's start, and there is only one",
    "test_error_at_task_unpickle": OWN_FUTURE,
    "test_exit_at_task_unpickle": OWN_FUTURE,
    "test_error_during_result_unpickle_in_result_handler": OWN_FUTURE,
    "test_exit_during_result_unpickle_in_result_handler": OWN_FUTURE,
    "FailingInitializerTest.test_initializer": f"{PRIVATE}, and expects the worker to log",
}


def modules():
    """The tests are one module in early releases of 3.11, and a package since."""
    name = "test.test_concurrent_futures"
    if "PLANCAST_LONG_TESTS" not in os.environ:
        pytest.importorskip(name)
    top = importlib.import_module(name)
    inner = pkgutil.iter_modules(getattr(top, "__path__", []), f"{name}.")
    return [top, *(importlib.import_module(it.name) for it in inner)]


def cases():
    # Workers here are new interpreters, as with the spawn method.
    for module in modules():
        for name, suite in vars(module).items():
            if name.startswith("ProcessPoolSpawn") and issubclass(suite, unittest.TestCase):
                for test in unittest.defaultTestLoader.getTestCaseNames(suite):
                    full = f"{name.removeprefix('ProcessPoolSpawn')}.{test}"
                    why = DOES_NOT_APPLY.get(test, DOES_NOT_APPLY.get(full))
                    marks = [pytest.mark.xfail(reason=why, strict=True)] if why else []
                    yield pytest.param(module, suite, test, id=full, marks=marks)


@pytest.mark.parametrize(("module", "suite", "test"), list(cases()))
def test_cpython(module, suite, test, monkeypatch, request):
    monkeypatch.setattr(suite, "executor_type", plancast.Executor)
    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", plancast.Executor)
    if run := getattr(module, "assert_python_ok", None):
        # These tests write a program that imports the executor's class by its name.
        def run_ours(flag, source):
            return run(
                flag, source.replace("from concurrent.futures import", "from plancast import")
            )

        monkeypatch.setattr(module, "assert_python_ok", run_ours)

    if request.node.get_closest_marker("xfail"):
        # A failure's traceback keeps the executor's thread, for which this would wait and wait.
        monkeypatch.setattr("test.support.threading_helper.threading_cleanup", lambda *_: None)

    result = suite(test).run()

    for _, reason in result.skipped:
        pytest.skip(reason)
    assert not [text for _, text in result.errors + result.failures]
