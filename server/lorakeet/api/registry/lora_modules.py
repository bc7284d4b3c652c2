"""Loads the adapters that `--lora-modules` names."""

import asyncio
import logging
from collections.abc import Iterable

from lorakeet.api.registry.registry import Registry
from lorakeet.common.errors import LorakeetError
from lorakeet.storage.subfolders import is_pattern

logger = logging.getLogger(__name__)


async def load_lora_modules(registry: Registry, modules: Iterable[tuple[str, str]]) -> None:
    """Takes (name, source) pairs. An adapter that fails is logged, and the others are still served.

    A source that ends in a pattern, such as `run/checkpoint-*`, serves each match as `NAME-FOLDER`.
    """

    async def load(name: str, source: str, *, expand: bool) -> None:
        try:
            if expand:
                matches = (await registry.store.expand(source)).items()
                await asyncio.gather(
                    *(load(f"{name}-{folder}", one, expand=False) for folder, one in matches)
                )
            else:
                await registry.load(name, source)
        except LorakeetError as error:
            logger.error("'%s' is not served: %s", name, error)

    await asyncio.gather(*(load(name, source, expand=is_pattern(source)) for name, source in modules))
