import subprocess
import sys
import textwrap

import pytest

import plancast


@pytest.fixture(scope="session")
def executor():
    with plancast.Executor(max_workers=3) as executor:
        yield executor


@pytest.fixture
def script(tmp_path):
    """Runs a program as a user's `__main__`, and returns what it printed."""

    def run(source, prefix=()):
        path = tmp_path / "script.py"
        path.write_text("import plancast\n" + textwrap.dedent(source))
        done = subprocess.run([*prefix, sys.executable, path], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run
