"""Values whose large buffers are read in place, by pickle protocol 5.

A value is a count, that many lengths, and that many parts: the pickle and then its buffers. Each
part starts at a multiple of 64, as Arrow recommends.
"""

import pickle
import struct
from typing import Any

from . import _native

_ALIGNMENT = 64


def lay_out(pickled: bytes, buffers: list[pickle.PickleBuffer]) -> list[bytes | memoryview]:
    """Returns the pieces that make a value when they are written end to end."""
    parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    header = struct.pack(f"<{1 + len(parts)}Q", len(parts), *map(len, parts))

    pieces: list[bytes | memoryview] = [header]
    end = len(header)
    for part in parts:
        padding = -end % _ALIGNMENT
        pieces += bytes(padding), part
        end += padding + len(part)
    return pieces


def load(buffer: _native.Buffer | _native.AliasBuffer) -> Any:
    """Unpickles a value. Its arrays refer to `buffer`, and so keep it."""
    whole = memoryview(buffer)
    (count,) = struct.unpack_from("<Q", whole)

    parts = []
    end = 8 + 8 * count
    for length in struct.unpack_from(f"<{count}Q", whole, 8):
        start = end + -end % _ALIGNMENT
        end = start + length
        parts.append(whole[start:end])
    return pickle.loads(parts[0], buffers=parts[1:])


def load_shared(buffer: _native.Buffer) -> Any:
    """Like `load`, for a value in a store, whose arrays must outlast a fork."""
    (count,) = struct.unpack_from("<Q", memoryview(buffer))
    has_arrays = count > 1
    return load(_native.AliasBuffer(buffer) if has_arrays else buffer)
