"""Hosts that the command starts, on loopback."""

import os
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from support import die, tally, wait_until

import plancast
from plancast import Stage

COMMAND = [sys.executable, "-m", "plancast", "host"]


def new_token(path):
    path.touch(0o600)
    path.write_text(os.urandom(16).hex() + "\n")
    return path


@pytest.fixture
def token(tmp_path):
    return new_token(tmp_path / "token")


@pytest.fixture
def start():
    processes = []

    def start(*flags):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [*COMMAND, "--listen=127.0.0.1:0", *flags]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        processes.append(process)
        return process, process.stdout.readline().split()[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def connect(token, *addresses, **options):
    credentials = plancast.Credentials(token_file=token)
    return plancast.Executor(hosts=addresses, credentials=credentials, **options)


def test_all_hosts_take_calls_and_broadcasts(start, token):
    a, at_a = start("--workers=1", "--token-file", token)
    b, at_b = start("--workers=2", "--token-file", token)

    def meet(_):
        tally(token.with_name("met"))
        wait_until(lambda: token.with_name("met").stat().st_size == 3)
        return os.getppid()

    with connect(token, at_a, at_b) as executor:
        ones = executor.broadcast(np.ones(1_000_000))
        assert executor.run_on_each(np.sum, ones).result() == [1_000_000] * 3
        assert Counter(executor.map(meet, range(3))) == {a.pid: 1, b.pid: 2}
        assert sum(executor.map(lambda n: n * int(ones[n]), range(10_000))) == 49_995_000


def test_stages_survive_a_lost_host_and_later_calls_pass_it_over(start, token):
    doomed, at_doomed = start("--workers=1", "--token-file", token)
    _, at_other = start("--workers=1", "--token-file", token)
    pid = doomed.pid

    def produce(task):
        for partition in range(task.partitions):
            task.write(partition, task.index)

    def consume(task, batches):
        if tally(token.with_name("consumers")) == 1:
            os.kill(pid, signal.SIGKILL)
        return sorted(batches)

    with connect(token, at_doomed, at_other) as executor:
        last = Stage(consume, Stage(produce, tasks=8), tasks=4)
        assert executor.run_stages(last, attempts=5).result() == [list(range(8))] * 4
        assert doomed.wait() == -signal.SIGKILL
        assert list(executor.map(abs, range(100))) == list(range(100))


def test_a_host_that_restarts_is_used_again_with_all_that_was_shared(start, token):
    first, address = start("--workers=1", "--token-file", token)
    with connect(token, address, initializer=tally, initargs=[token.with_name("starts")]) as it:
        ones = it.broadcast(np.ones(1000))
        assert it.submit(np.sum, ones).result() == 1000

        first.kill()
        first.wait()
        assert it.submit(np.sum, ones).exception().kind == "Unreachable"

        start("--workers=1", "--token-file", token, "--listen", address)
        wait_until(lambda: not it.submit(abs, 1).exception())
        assert it.submit(np.sum, ones).result() == 1000
    assert token.with_name("starts").read_text() == ".."


def test_a_call_with_attempts_outlasts_the_restart_of_its_only_host(start, token):
    first, address = start("--workers=1", "--token-file", token)
    tries = token.with_name("tries")

    def work():
        if tally(tries) == 1:
            signal.pause()
        return "done"

    with connect(token, address, attempts=3) as executor:
        future = executor.submit(work)
        wait_until(lambda: tries.exists() and tries.stat().st_size)
        first.kill()
        first.wait()
        start("--workers=1", "--token-file", token, "--listen", address)
        assert future.result() == "done"


def test_a_result_from_another_host_can_be_large(start, token):
    _, address = start("--workers=1", "--token-file", token)
    with connect(token, address) as executor:
        result = executor.submit(np.arange, 5_000_000).result()
    assert np.array_equal(result, np.arange(5_000_000))


def test_a_kill_on_another_host_costs_a_map_only_its_own_call(start, token):
    addresses = [start("--workers=1", "--token-file", token)[1] for _ in range(2)]

    def work(n):
        tally(token.with_name("calls"))
        return die() if n == 700 and tally(token.with_name("tries")) == 1 else n

    with connect(token, *addresses, attempts=2) as executor:
        assert list(executor.map(work, range(2000))) == list(range(2000))
    assert token.with_name("calls").stat().st_size == 2001


def test_executors_that_share_a_host_each_run_their_own_initializer(start, token):
    host, address = start("--workers=1", "--token-file", token)
    for name in "ab":
        with connect(token, address, initializer=tally, initargs=[token.with_name(name)]) as it:
            assert list(it.map(abs, [-1, -2, -3])) == [1, 2, 3]
        assert token.with_name(name).read_text() == "."

    host.terminate()
    assert host.wait() == 0


def test_a_wrong_token_is_denied(start, token):
    _, address = start("--workers=1", "--token-file", token)
    with pytest.raises(plancast.Error) as raised:
        connect(new_token(token.with_name("other")), address)
    assert raised.value.kind == "Denied"


def test_certificates_can_take_the_place_of_a_token(start, tmp_path):
    def certify(name, *more):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        subprocess.run(["openssl", "req", "-x509", *key, *files, *more], cwd=tmp_path, check=True)

    certify("ca")
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    certify("node", "-CA", "ca.pem", "-CAkey", "ca.key", *extensions)
    ca, cert, key = (tmp_path / name for name in ("ca.pem", "node.pem", "node.key"))

    _, address = start("--workers=1", "--tls-ca", ca, "--tls-cert", cert, "--tls-key", key)
    credentials = plancast.Credentials(tls_ca=ca, tls_cert=cert, tls_key=key)
    with plancast.Executor(hosts=[address], credentials=credentials) as executor:
        assert executor.submit(abs, -1).result() == 1


def test_a_host_never_listens_without_credentials(tmp_path):
    for address in "127.0.0.1:0", tmp_path / "socket":
        done = subprocess.run([*COMMAND, "--listen", address], capture_output=True, text=True)
        assert done.returncode == 2 and "need credentials" in done.stderr
