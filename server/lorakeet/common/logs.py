"""One log format for the front end and every rank."""

import json
import logging
import os
import re

_SETTINGS = "_LORAKEET_LOGS"
_BARE = re.compile(r"[A-Za-z0-9_./:@-]+")


class Fields(dict[str, object]):
    """A message that is the line's own fields in JSON, and `name=value` pairs in text."""

    def __str__(self) -> str:
        return " ".join(
            f"{name}={value if isinstance(value, str) and _BARE.fullmatch(value) else json.dumps(value)}"
            for name, value in self.items()
        )


def access_logger() -> logging.Logger:
    """Whoever asks for an access log gets it, whatever the log's level."""
    logger = logging.getLogger("lorakeet.access")
    logger.setLevel(logging.INFO)
    return logger


def configure(format: str | None = None, level: str | None = None) -> None:
    """With no arguments, logs as the process that started this one does."""
    inherited = os.environ.get(_SETTINGS, "text info").split()
    format, level = format or inherited[0], level or inherited[1]
    os.environ[_SETTINGS] = f"{format} {level}"

    handler = logging.StreamHandler()
    if format == "json":
        from pythonjsonlogger.json import JsonFormatter

        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(JsonFormatter([*names, "message"], rename_fields=names, timestamp="time"))
        os.environ["TQDM_DISABLE"] = "1"
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("lorakeet").setLevel(level.upper())
    logging.captureWarnings(True)


def adopt(library: str) -> None:
    """Routes a library's logger through our handler, in place of the one that it installed at import."""
    logger = logging.getLogger(library)
    logger.handlers.clear()
    logger.propagate = True
