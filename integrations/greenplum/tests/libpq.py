"""A small client over the installation's own libpq, so that the tests need no Python package."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_void_p
from functools import cache

Row = tuple[str | None, ...]

NOTICE_PROCESSOR = ctypes.CFUNCTYPE(None, c_void_p, c_char_p)

SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "PQconnectdb": (c_void_p, [c_char_p]),
    "PQstatus": (c_int, [c_void_p]),
    "PQerrorMessage": (c_char_p, [c_void_p]),
    "PQparameterStatus": (c_char_p, [c_void_p, c_char_p]),
    "PQbackendPID": (c_int, [c_void_p]),
    "PQsetNoticeProcessor": (c_void_p, [c_void_p, NOTICE_PROCESSOR, c_void_p]),
    "PQfinish": (None, [c_void_p]),
    "PQsendQuery": (c_int, [c_void_p, c_char_p]),
    "PQsendPrepare": (c_int, [c_void_p, c_char_p, c_char_p, c_int, c_void_p]),
    "PQsendQueryPrepared": (
        c_int,
        [c_void_p, c_char_p, c_int, c_void_p, c_void_p, c_void_p, c_int],
    ),
    "PQgetResult": (c_void_p, [c_void_p]),
    "PQresultErrorMessage": (c_char_p, [c_void_p]),
    "PQntuples": (c_int, [c_void_p]),
    "PQnfields": (c_int, [c_void_p]),
    "PQgetisnull": (c_int, [c_void_p, c_int, c_int]),
    "PQgetvalue": (c_char_p, [c_void_p, c_int, c_int]),
    "PQclear": (None, [c_void_p]),
}


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(os.path.join(os.environ["GPHOME"], "lib", "libpq.so.5"))
    for name, (result, arguments) in SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype = result
        function.argtypes = arguments
    return loaded


class ServerError(Exception):
    pass


class Session:
    def __init__(self, conninfo: str) -> None:
        self.pq = library()
        self.connection = self.pq.PQconnectdb(conninfo.encode())
        if self.pq.PQstatus(self.connection) != 0:
            error = self._last_error()
            self.close()
            raise error
        self.pid: int = self.pq.PQbackendPID(self.connection)

        self.notices: list[str] = []
        self.processor = NOTICE_PROCESSOR(lambda _, text: self.notices.append(text.decode()))
        self.pq.PQsetNoticeProcessor(self.connection, self.processor, None)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.pq.PQfinish(self.connection)
        self.connection = None

    def reported(self, setting: str) -> str | None:
        """What the server told this client of a setting, unasked."""
        value: bytes | None = self.pq.PQparameterStatus(self.connection, setting.encode())
        return None if value is None else value.decode()

    def send(self, sql: str) -> None:
        """Starts a statement. `rows` waits for it."""
        if not self.pq.PQsendQuery(self.connection, sql.encode()):
            raise self._last_error()

    def rows(self) -> list[Row]:
        """The last result of what was sent, or its first error."""
        rows: list[Row] = []
        error = b""
        while result := self.pq.PQgetResult(self.connection):
            error = error or self.pq.PQresultErrorMessage(result)
            rows = [self._row(result, number) for number in range(self.pq.PQntuples(result))]
            self.pq.PQclear(result)

        if error:
            raise ServerError(error.decode())
        return rows

    def run(self, sql: str) -> list[Row]:
        self.send(sql)
        return self.rows()

    def value(self, sql: str) -> str:
        [(value,)] = self.run(sql)
        assert value is not None, f"{sql} gave NULL"
        return value

    def prepare(self, name: str, sql: str) -> None:
        """Prepares a statement in the extended protocol."""
        if not self.pq.PQsendPrepare(self.connection, name.encode(), sql.encode(), 0, None):
            raise self._last_error()
        self.rows()

    def execute(self, name: str, parameters: Sequence[str] = ()) -> list[Row]:
        values = (c_char_p * len(parameters))(*(value.encode() for value in parameters))
        arguments = (name.encode(), len(parameters), values, None, None, 0)
        if not self.pq.PQsendQueryPrepared(self.connection, *arguments):
            raise self._last_error()
        return self.rows()

    def _row(self, result: int, number: int) -> Row:
        return tuple(
            None
            if self.pq.PQgetisnull(result, number, column)
            else self.pq.PQgetvalue(result, number, column).decode()
            for column in range(self.pq.PQnfields(result))
        )

    def _last_error(self) -> ServerError:
        return ServerError(self.pq.PQerrorMessage(self.connection).decode())
