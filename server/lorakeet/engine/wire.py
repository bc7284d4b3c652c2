"""What crosses the socket between the front end and the engine's process.

A frame is a length and a msgpack value. Until the engine runs, they are a `Start` one way and its
`Handshake` the other. Every later one is a list of commands, or of events.
"""

import struct
from collections.abc import Iterator

import msgspec

from lorakeet.engine.config import EngineConfig, EngineInfo


class Start(msgspec.Struct):
    config: EngineConfig
    dry_run: bool = False


Handshake = EngineInfo | str | None
"""The engine is ready; or this is why it cannot start; or a dry run has found nothing against it."""

HEARTBEAT_SECONDS = 0.5
"""The step loop sends a frame this often, empty if need be, so that silence means it is stuck."""

_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode


def frame(value: object) -> bytes:
    payload = _encode(value)
    return _LENGTH.pack(len(payload)) + payload


def take_frames(received: bytearray) -> Iterator[bytearray]:
    """Removes each whole frame from the front of the buffer, and yields its payload."""
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            return
        payload = received[_LENGTH.size : end]
        del received[:end]
        yield payload
