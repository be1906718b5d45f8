import os
import signal
import time
from pathlib import Path


def wait_until(condition):
    """For what another process does without telling anyone."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def tally(path):
    """Counts a call, from any process, and returns how many there have been."""
    with open(path, "ab", buffering=0) as file:
        file.write(b".")
        return file.tell()


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def mapped_file(address):
    """The file that this process has at an address, and the offset in it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, _, *name = line.split()
        start, end = (int(it, 16) for it in span.split("-"))
        if start <= address < end:
            return "".join(name), int(offset, 16) + address - start


def bytes_used(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.glob("*/store"))
