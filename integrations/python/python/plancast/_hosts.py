"""Starting a host on this machine, and knowing one on another."""

import dataclasses
import json
import multiprocessing
import os
import re
import subprocess
import sys
from typing import TypeAlias

from . import _native
from ._errors import Error

Path: TypeAlias = str | os.PathLike[str]

# Unlike its arguments, a worker's environment is hidden from other users.
SETTINGS_VARIABLE = "PLANCAST_PYTHON_WORKER"

# Its arguments are the path, `--`, and this program's arguments. The path is set first, so that the
# worker finds the same modules, this package included.
_WORKER = (
    "import sys; end = sys.argv.index('--'); sys.path[:] = sys.argv[1:end]; del sys.argv[:end + 1];"
    " import plancast._worker; plancast._worker.main()"
)

# Functions travel as bytecode, which another version of Python would misread.
_VERSIONS = f"plancast {_native.__version__} on {sys.implementation.cache_tag}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Credentials:
    """What an executor and its hosts show each other: a shared token, certificates, or both.

    `token_file` holds at least 16 random characters, and has mode 600. `tls_ca` has the authorities
    to trust, and `tls_cert` and `tls_key` this end's identity. `allow_plaintext` lets a host listen
    beyond loopback without TLS, for a network that is trusted.
    """

    token_file: Path | None = None
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_plaintext: bool = False

    def __post_init__(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("a TLS certificate and its key go together; give both")
        if self.token_file is None and (self.tls_cert is None or self.tls_ca is None):
            raise ValueError(
                "a host runs what it is sent, so both ends need credentials; give a token file,"
                " or a TLS certificate, key and authority"
            )


def default_workers() -> int:
    return len(os.sched_getaffinity(0))


def start(
    workers: int,
    store_dir: Path,
    max_calls: int | None = None,
    listen: tuple[str, Credentials] | None = None,
) -> _native.Host:
    """Starts a host, without waiting for its workers. By default only this user can reach it."""
    settings = {
        "authkey": multiprocessing.current_process().authkey.hex(),
        "credentials": listen and dataclasses.asdict(listen[1]),
        "max_calls": max_calls,
    }
    environment = {SETTINGS_VARIABLE: json.dumps(settings, default=os.fspath)}

    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    path = [os.path.abspath(entry) for entry in sys.path]
    # The writer's name tells an executor what it must know, even while workers are starting.
    named = listen and (*listen, f"{workers} workers of {_VERSIONS}")
    arguments = [*flags, "-c", _WORKER, *path, "--", *sys.argv]
    return _native.Host(sys.executable, arguments, environment, workers, store_dir, named)


def count_workers(coordinator: _native.Coordinator, address: str) -> int:
    """Connects to a host that the command has started, and returns how many workers it has."""
    found = re.fullmatch(r"(\d+) workers of (.*)", coordinator.greet(address) or "")
    if found is None:
        raise Error(
            f"host {address} has no Python workers; start it with `python -m plancast host`",
            "InvalidInput",
        )
    if found[2] != _VERSIONS:
        raise Error(
            f"host {address} runs {found[2]}, and this is {_VERSIONS}; use the same on both",
            "WrongVersion",
        )
    return int(found[1])
