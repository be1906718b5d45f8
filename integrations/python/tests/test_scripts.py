"""Whole programs: their `__main__`, their signals, their ends and their `/dev/shm`."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import is_alive, wait_until


def test_what_an_initializer_does_to_globals_lasts(script):
    assert (
        script("""
        model, cache, scale = None, {}, 1

        def load(name):
            global model, fresh
            model, fresh = name, "!"
            cache["size"] = 7

        def predict(n):
            return f"{model}{fresh}{cache['size'] * n * scale}"

        with plancast.Executor(2, initializer=load, initargs=["m"]) as executor:
            print(executor.submit(predict, 1).result(), *executor.map(predict, [2, 3]))
            scale = 10
            print(executor.submit(predict, 1).result())
    """)
        == "m!7 m!14 m!21\nm!70"
    )


def test_what_an_initializer_does_to_classes_and_functions_lasts(script):
    assert (
        script("""
        class Settings:
            factor, names, calls = 1, [], 0

        def load():
            Settings.factor = 7
            Settings.names.append("m")
            predict.suffix = "!"

        def predict(n):
            Settings.calls += 1
            return f"{Settings.names[0]}{Settings.factor * n}{predict.suffix}{Settings.calls}"

        with plancast.Executor(1, initializer=load) as executor:
            print(executor.submit(predict, 1).result(), *executor.map(predict, [2, 3]))
    """)
        == "m7!1 m14!2 m21!3"
    )


def test_a_module_may_have_an_executor_but_not_use_it_as_it_is_imported(script, tmp_path):
    module = "import plancast\nexecutor = plancast.Executor(1)\ndef one(): return 1\n"
    (tmp_path / "idle.py").write_text(module)
    (tmp_path / "eager.py").write_text(module + "error = executor.submit(one).exception()")
    assert (
        script("""
        import eager, glob, idle

        def children():
            return "".join(open(it).read() for it in glob.glob("/proc/self/task/*/children"))

        submit = idle.executor.submit
        print(submit(idle.one).result(), repr(submit(children).result()))
        print("under `if __name__" in str(eager.error))
    """)
        == "1 ''\nTrue"
    )


def test_workers_get_the_programs_arguments_however_many(script):
    assert (
        script("""
        import sys
        sys.argv += ["--", *(f"part-{n}.csv" for n in range(20_000))]
        print(plancast.Executor(1).submit(lambda: sys.argv).result() == sys.argv)
    """)
        == "True"
    )


def test_a_global_that_a_task_assigns_stays_with_its_worker(script):
    assert (
        script("""
        calls = 0

        def count(_=None):
            global calls
            calls += 1
            return calls

        with plancast.Executor(1) as executor:
            executor.run_on_each(count).result()
            print(*executor.map(count, range(3)), executor.submit(count).result(), calls)
    """)
        == "2 3 4 5 0"
    )


def test_maps_at_once_each_see_the_globals_that_they_were_given(script):
    assert (
        script("""
        with plancast.Executor(2) as executor:
            maps = []
            for factor in range(4):
                maps.append(executor.map(lambda n: n * factor, [1] * 500))
            print(*map(sum, maps))
    """)
        == "0 500 1000 1500"
    )


def test_a_function_that_is_called_again_shows_every_change(script):
    assert (
        script("""
        import random, xml
        from math import floor as rounded

        scale, offsets, draw = 1, [0], random.Random(1).random

        def constant(n=1): return rounded(scale * n + 0.5)
        def listed(): return offsets[0]
        def drawn(): return draw()
        def late(): return hasattr(xml, "dom") and xml.dom.__name__
        def read(): return globals().get("note")
        def write(then):
            global note
            note = "noted"
            return then()

        with plancast.Executor(1) as executor:
            call = lambda *args: executor.submit(*args).result()
            seen = [call(constant), call(listed), call(late), call(read), call(drawn) == drawn()]
            scale, offsets[0] = 2, 7
            import xml.dom
            seen += call(constant), call(listed), call(late), call(drawn) == drawn()
            constant.__defaults__ = (3,)
            seen.append(call(constant))
            from math import ceil as rounded
            print(*seen, call(constant), call(write, read), call(read))
    """)
        == "1 0 False None True 2 7 xml.dom True 6 7 noted noted"
    )


def test_a_call_amid_a_map_does_not_change_the_maps_classes(script):
    assert (
        script("""
        class Model:
            def predict(self, n):
                return n * factor

        with plancast.Executor(1) as executor:
            factor = 1
            results = executor.map(lambda n: Model().predict(n), [1] * 9, buffersize=1)
            factor = 2
            print(sum(it * executor.submit(Model().predict, 1).result() for it in results))
    """)
        == "18"
    )


def test_classes_of_main_come_back_as_themselves_and_unchanged(script):
    assert (
        script("""
        import dataclasses, enum, functools

        class Unit(enum.Enum):
            METRE = 1

        class Negative(Exception):
            pass

        @dataclasses.dataclass
        class Length:
            n: int
            unit: Unit = Unit.METRE

            def scaled(self):
                if self.n < 0:
                    raise Negative
                return Length(fibonacci(self.n) * scale)

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        scale, method = 2, Length.scaled
        with plancast.Executor(2) as executor:
            lengths = [Length(n % 50) for n in range(2000)]
            assert list(executor.map(Length.scaled, lengths)) == [it.scaled() for it in lengths]
            assert type(executor.submit(Length(-1).scaled).exception()) is Negative
        print(Length.scaled is method)
    """)
        == "True"
    )


def test_an_initializer_takes_the_locks_queues_and_values_of_multiprocessing(script):
    assert (
        script("""
        import multiprocessing

        def keep(*shared):
            global total, queue
            total, queue = shared

        def add(n):
            with total.get_lock():
                total.value += n
            queue.put(n)

        context = multiprocessing.get_context("spawn")
        mine = context.Value("i", 0), context.Queue()
        with plancast.Executor(2, context, keep, mine) as executor:
            list(executor.map(add, range(100)))
            print(mine[0].value, sum(mine[1].get() for _ in range(100)))
    """)
        == "4950 4950"
    )


def test_a_forked_child_cannot_use_the_executor_and_does_not_harm_it(script):
    assert (
        script("""
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        with plancast.Executor(1) as executor:
            if os.fork() == 0:
                try:
                    executor.submit(abs, -1)
                except plancast.Error as error:
                    print(error.kind)
                sys.exit()
            os.wait()
            print(executor.submit(abs, -1).result())
    """)
        == "Forked\n1"
    )


def test_a_small_dev_shm_works_and_says_what_to_do_when_it_is_full(script):
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"']
    if subprocess.run([*small, "sh", "true"]).returncode != 0:
        assert "PLANCAST_REQUIRE_PRIVILEGED" not in os.environ
        pytest.skip("it needs a mount namespace")

    assert (
        script(
            """
        import tempfile, time
        import numpy as np

        def remedy(future):
            error = future.exception()
            return error.kind, "--shm-size" in str(error)

        with plancast.Executor(2) as executor:
            for n in range(3):
                table = executor.broadcast(np.full(40_000_000, n, np.uint8))
                assert executor.run_on_each(np.max, table).result() == [n, n]
                del table
            assert sum(executor.map(len, [bytes(20_000_000)] * 8)) == 160_000_000

            # Only one fits at a time, and the other waits longer than the writer would let it.
            slow = lambda data: time.sleep(1.5) or len(data)
            assert sum(executor.map(slow, [bytes(35_000_000)] * 2)) == 70_000_000

            print(*remedy(executor.submit(len, bytes(100_000_000))))
            print(*remedy(executor.submit(bytes, 100_000_000)))
            print(executor.submit(abs, -1).result())

        with plancast.Executor(1, store_dir=tempfile.gettempdir()) as executor:
            print(executor.submit(len, executor.broadcast(bytes(100_000_000))).result())
    """,
            prefix=[*small, "sh"],
        )
        == "Full True\nFull True\n1\n100000000"
    )


WAITS = {
    "result": "executor.submit(time.sleep, 600).result()",
    "map": "list(executor.map(time.sleep, [600] * 9))",
    "with": "with executor: executor.submit(time.sleep, 600).result()",
    "shutdown": "executor.submit(time.sleep, 600); executor.shutdown()",
    "stages": "executor.run_stages(plancast.Stage(lambda _: time.sleep(600), tasks=2)).result()",
    "store": "plancast.Store(directory + '/own').wait('never')",
    "connection": "plancast.Executor(hosts=[silent_address], credentials=credentials)",
}


@pytest.mark.parametrize(
    ("wait", "number"),
    [*((wait, signal.SIGINT) for wait in WAITS), ("result", signal.SIGKILL)],
)
def test_a_signal_ends_any_wait_and_leaves_nothing(tmp_path, wait, number):
    # The thread can print only if the wait has let go of the GIL, as nothing else would make it.
    source = textwrap.dedent(f"""
        import os, plancast, signal, socket, sys, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        directory = {str(tmp_path)!r}
        silent = socket.create_server(("127.0.0.1", 0))
        silent_address = "127.0.0.1:%d" % silent.getsockname()[1]
        credentials = plancast.Credentials(token_file=directory + "/token")

        executor = plancast.Executor(1, store_dir=directory)
        pid = executor.submit(os.getpid).result()
        sys.setswitchinterval(1000)
        threading.Timer(0.3, print, [pid], dict(flush=True)).start()
        {WAITS[wait]}
    """)
    (tmp_path / "token").touch(0o600)
    (tmp_path / "token").write_text(os.urandom(16).hex())

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], text=True, **pipes) as program:
        try:
            worker = int(program.stdout.readline())
            program.send_signal(number)
            assert program.wait(20) == -number
        finally:
            program.kill()
        assert ("KeyboardInterrupt" in program.stderr.read()) == (number == signal.SIGINT)
    wait_until(lambda: not is_alive(worker) and not list(tmp_path.glob("plancast-host-*")))


def test_the_example_survives_its_kill_and_agrees_with_one_process(tmp_path):
    generator = Path(sys.executable).with_name("tpchgen-cli")
    tables = "--tables=customer,orders,lineitem"
    subprocess.run(
        [generator, "parquet", "-s0.02", "--parts=4", tables, "-o", tmp_path], check=True
    )

    example = Path(__file__).parents[1] / "examples/tpch_q3.py"
    lines = subprocess.check_output([sys.executable, example, tmp_path], text=True).splitlines()

    assert lines[0].startswith("killing worker")
    assert lines[11:] == ["one process gives the same answer"]


def test_a_worker_that_is_still_starting_at_shutdown_prints_nothing(script):
    source = """
        for _ in range(5):
            with plancast.Executor(2, max_tasks_per_child=1) as executor:
                print(executor.submit(abs, -1).result(), end="")
    """
    assert script(source) == "11111"
