"""Messages between processes. A frame is a 32-bit length followed by a msgpack value."""

import contextlib
import select
import socket
import struct
from collections.abc import Iterator

import msgspec

_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 18
_encode = msgspec.msgpack.Encoder().encode


def frame(value: object) -> bytes:
    payload = _encode(value)
    return _LENGTH.pack(len(payload)) + payload


def take_frames(received: bytearray) -> Iterator[bytearray]:
    """Removes each complete frame from the front of the buffer, and yields its payload."""
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            return
        payload = received[_LENGTH.size : end]
        del received[:end]
        yield payload


class ChannelClosedError(Exception):
    """The process at the other end has exited or closed its socket."""


class Channel:
    """Sending never blocks: what the socket cannot take yet is buffered until a later call."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._received = bytearray()
        self._unsent = bytearray()

    @property
    def poll_events(self) -> int:
        """The events to wait for with `select.poll`."""
        return select.POLLIN | (select.POLLOUT if self._unsent else 0)

    def send(self, value: object) -> None:
        self._unsent += frame(value)
        self._flush()

    def receive(self, timeout: float | None = 0.0) -> list[bytearray]:
        """Returns the frames that have arrived, possibly none. Waits up to `timeout` for socket activity."""
        if timeout != 0:
            poller = select.poll()
            poller.register(self.socket, self.poll_events)
            poller.poll(None if timeout is None else timeout * 1000)
        if self._unsent:
            self._flush()
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise ChannelClosedError
        self._received += data
        return list(take_frames(self._received))

    def _flush(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):  # `receive` reports a closed socket
            del self._unsent[: self.socket.send(self._unsent)]
