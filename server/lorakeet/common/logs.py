"""One log format for the front end and every rank. It is chosen by variables, which children inherit."""

import logging
import os

FORMAT_VARIABLE = "LORAKEET_LOG_FORMAT"
LEVEL_VARIABLE = "LORAKEET_LOG_LEVEL"


def configure() -> None:
    handler = logging.StreamHandler()
    if os.environ.get(FORMAT_VARIABLE) == "json":
        from pythonjsonlogger.json import JsonFormatter

        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(
            JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time")
        )
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("lorakeet").setLevel(os.environ.get(LEVEL_VARIABLE, "info").upper())
    logging.captureWarnings(True)
