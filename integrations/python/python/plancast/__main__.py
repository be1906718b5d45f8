"""`python -m plancast host`: a writer and workers, for executors on other machines."""

import argparse
import signal
import sys
import time

from . import _hosts, _native
from ._errors import Error

# How long a wait lasts between two looks at the signals.
_SLICE_SECONDS = 0.05


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m plancast")
    host = parser.add_subparsers(required=True).add_parser(
        "host",
        help="run workers for executors on other machines",
        description="Runs whatever an executor with these credentials sends. SIGTERM lets running"
        " tasks finish, and Ctrl-C does not.",
    )
    add = host.add_argument
    add("--listen", required=True, metavar="HOST:PORT", help="port 0 takes a free one")
    add("--workers", type=int, default=_hosts.default_workers(), help="default: one for each CPU")
    add("--token-file", metavar="FILE", help="the shared token, with mode 600")
    add("--tls-cert", metavar="FILE", help="this host's certificate chain")
    add("--tls-key", metavar="FILE", help="the certificate's private key")
    add("--tls-ca", metavar="FILE", help="the authorities of executors and other hosts")
    add("--allow-plaintext", action="store_true", help="listen beyond loopback without TLS")
    add("--store-dir", default="/dev/shm", metavar="DIR", help="default: /dev/shm")
    return parser


def _serve(host: _native.Host) -> None:
    terminations: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: terminations.append(number))

    while not terminations and not host.wait_ready(_SLICE_SECONDS):
        pass
    print(f"listening at {host.address()}", flush=True)

    while not terminations:
        time.sleep(_SLICE_SECONDS)
        try:
            host.check()
        except Error as error:
            # The host keeps trying to replace a worker, and its others still serve.
            if error.kind != "WorkerDied":
                raise

    while not host.drain(_SLICE_SECONDS):
        pass


def main() -> int:
    parser = _parser()
    options = vars(parser.parse_args())
    address, workers, store_dir = (options.pop(name) for name in ("listen", "workers", "store_dir"))
    try:
        credentials = _hosts.Credentials(**options)
    except ValueError as error:
        parser.error(str(error))
    if workers < 1:
        parser.error("--workers must be greater than 0")

    try:
        host = _hosts.start(workers, store_dir, listen=(address, credentials))
        try:
            _serve(host)
        finally:
            host.kill()
    except Error as error:
        print(f"plancast: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
