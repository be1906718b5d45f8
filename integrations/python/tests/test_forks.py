"""An array in a store keeps its values in a forked child, whatever becomes of the parent."""

import subprocess
import sys

import pytest

# In the store's reserved memory, and in memory that it borrows.
LENGTHS = [1000, 6_000_000]


@pytest.mark.parametrize("length", LENGTHS)
def test_a_child_that_closes_its_descriptors_keeps_what_its_parent_drops(script, tmp_path, length):
    source = f"""
        import os, signal
        import numpy as np

        store = plancast.Store({str(tmp_path / "store")!r})
        store.publish("sevens", np.full({length}, 7), readers=1)
        sevens = store.wait("sevens")
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        if (child := os.fork()) == 0:
            os.closerange(3, 1024)
            os.kill(os.getppid(), signal.SIGUSR1)
            signal.sigwait([signal.SIGUSR1])
            print(*np.unique(sevens), sevens.flags.writeable, flush=True)
            os._exit(0)

        signal.sigwait([signal.SIGUSR1])
        print(*np.unique(sevens), flush=True)
        del sevens
        for n in range(3):
            store.publish(str(n), np.full({length}, 8))
        os.kill(child, signal.SIGUSR1)
        os.wait()
    """
    assert script(source) == "7\n7 False"


@pytest.mark.parametrize("length", LENGTHS)
def test_a_child_outlives_the_worker_and_the_executor(script, length):
    source = f"""
        import os, socket
        import numpy as np

        def leave_a_child(sevens, address):
            connection = socket.create_connection(address)
            if (child := os.fork()) == 0:
                connection.recv(1)
                connection.sendall(str(np.unique(sevens)).encode())
                os._exit(0)
            # The host kills a dead worker's whole group.
            os.setpgid(child, 0)
            os._exit(1)

        with socket.create_server(("127.0.0.1", 0)) as server, plancast.Executor(1) as executor:
            sevens = executor.broadcast(np.full({length}, 7))
            died = executor.submit(leave_a_child, sevens, server.getsockname()).exception()
            assert isinstance(died, plancast.WorkerDied), died
            del sevens, died
            for _ in range(3):
                executor.submit(len, executor.broadcast(np.full({length}, 8))).result()
            child, _ = server.accept()

        child.sendall(b"!")
        print(child.makefile().read())
    """
    assert script(source) == "[7]"


def test_a_child_crashes_if_no_copy_could_be_made_for_it(script, tmp_path):
    source = f"""
        import os, resource, signal, sys
        import numpy as np

        store = plancast.Store({str(tmp_path / "store")!r})
        store.publish("sevens", np.full({LENGTHS[-1]}, 7))
        sevens = store.wait("sevens")

        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + sevens.nbytes // 2, -1))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sys.unraisablehook = lambda raised: print(raised.exc_type.__name__, flush=True)
        if os.fork() == 0:
            os._exit(int(sevens[0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGSEGV, sevens[0])
    """
    assert script(source) == "MemoryError\nTrue 7"


def test_a_child_gets_an_array_that_arrives_in_the_middle_of_its_fork(tmp_path):
    # Hooks run in the reverse of their order, so this one comes after the package's.
    source = f"""if True:
        import os
        os.register_at_fork(before=lambda: arrays.append(store.wait("sevens")))
        import numpy as np, plancast

        store, arrays = plancast.Store({str(tmp_path / "store")!r}), []
        store.publish("sevens", np.full({LENGTHS[0]}, 7))
        if os.fork() == 0:
            os._exit(int(arrays[0][-1]))
        raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert subprocess.run([sys.executable, "-c", source]).returncode == 7


def test_signals_during_the_copy_do_not_harm_the_child(script, tmp_path):
    source = f"""
        import os, signal
        import numpy as np

        store = plancast.Store({str(tmp_path / "store")!r})
        store.publish("sevens", np.full({LENGTHS[-1]}, 7))
        arrays = [store.wait("sevens") for _ in range(3)]

        def interrupt(_, frame):
            if "plancast" in frame.f_globals["__name__"]:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        if os.fork() == 0:
            os._exit(int(sum(array[-1] for array in arrays)))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert script(source) == "21"
