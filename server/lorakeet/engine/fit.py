"""Checks adapters against the config of a base model that is not the one loaded."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import torch

from lorakeet.adapters.match import read_adapter
from lorakeet.adapters.pack import AdapterPacker
from lorakeet.adapters.threads import init_loader_thread
from lorakeet.common.errors import AdapterError, ModelError
from lorakeet.engine.messages import AdapterInfo, Failed, Fit, Loaded
from lorakeet.kernels.packed import UNIT
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec

logger = logging.getLogger(__name__)


class FitChecker:
    """Works in a thread of its own, so that neither steps nor adapter loads wait for it."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._thread = ThreadPoolExecutor(1, "fit", init_loader_thread)
        self.futures: list[Future[Loaded | Failed]] = []

    def submit(self, command: Fit) -> None:
        self.futures.append(self._thread.submit(self._check, command))

    def poll(self) -> list[Loaded | Failed]:
        answers = []
        while self.futures and self.futures[0].done():
            answers.append(self.futures.pop(0).result())
        return answers

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _check(self, command: Fit) -> Loaded | Failed:
        try:
            layout = _layout(command.model, command.model_version)
            adapter = read_adapter(Path(command.folder), layout, command.model_name)
            metadata = AdapterPacker(adapter, layout, self._dtype, None).metadata
        except ModelError as error:
            return Failed(command.id, "model", str(error))
        except AdapterError as error:
            return Failed(command.id, "adapter", str(error))
        except Exception as error:
            logger.exception("Checking %s against another base has failed", command.folder)
            return Failed(command.id, "engine", f"it cannot be checked: {error!r}")
        vocab_size = adapter.vocabulary.size if adapter.vocabulary else layout.spec.vocab_size
        return Loaded(
            command.id, AdapterInfo(metadata.rank, metadata.units * UNIT, vocab_size, metadata.warnings)
        )


@lru_cache(maxsize=1)
def _layout(model: str, _version: int) -> Layout:
    return Layout(read_spec(Path(model)))
