"""The messages on the socket between the front end and the engine's process.

Until the engine runs, the front end sends `Start` and the engine answers with a `Handshake`. After that,
each frame is a list of commands in one direction and a `Report` in the other.
"""

import msgspec

from lorakeet.engine.config import EngineConfig, EngineInfo
from lorakeet.engine.messages import Event


class Start(msgspec.Struct):
    config: EngineConfig
    dry_run: bool = False


Handshake = EngineInfo | str | None
"""The engine is ready; or why it cannot start; or None if a dry run found no problem."""

Report = list[Event] | str
"""A step's events, or the error that is ending the engine."""

HEARTBEAT_SECONDS = 0.5
"""The step loop sends a frame at least this often, even an empty one, so silence means that it is stuck."""
