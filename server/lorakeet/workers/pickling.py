"""Pickling for use on a thread, in a way that lets the event loop run meanwhile.

`pickle.dumps` and `loads` hold the GIL throughout. With a file they call it for every 64 KiB, and if its
methods are written in Python, each call is a chance to switch threads.
"""

import io
import pickle
from typing import Any


class _File(io.BytesIO):
    def write(self, data: Any) -> int:
        return super().write(data)

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size)


def dumps(value: object) -> bytes:
    pickle.dump(value, file := _File())
    return file.getvalue()


def loads(data: bytes | bytearray) -> Any:
    return pickle.load(_File(data))
