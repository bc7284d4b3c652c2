"""Follows the mounted catalog, by which a pod serves while the operator is down."""

import asyncio
import logging
import zlib
from pathlib import Path

from lorakeet.api.registry.registry import Registry
from lorakeet.common.catalog import Catalog

logger = logging.getLogger(__name__)


async def follow_catalog(registry: Registry, path: Path, every_seconds: float = 0.5) -> None:
    """Runs until it is cancelled. The kubelet swaps a link, so the file is looked up anew each time."""
    seen: object = None
    while True:
        try:
            stat = path.stat()
            if seen != (seen := (stat.st_ino, stat.st_mtime_ns, stat.st_size)):
                registry.apply(await asyncio.to_thread(lambda: Catalog.decode(path.read_bytes())))
        except FileNotFoundError:
            if seen != (seen := "absent"):
                logger.info("Waiting for the catalog at %s", path)
        except (OSError, ValueError, EOFError, zlib.error) as error:
            # The error's own text would quote the catalog, which holds credentials.
            logger.error("The catalog at %s cannot be read (%s), and is ignored", path, type(error).__name__)
        await asyncio.sleep(every_seconds)
