"""What the sections of one run share: a folder, the engine of the 8B shape, and the tables so far."""

import gc
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

from benchmarks.workload import Driver, copies, write_adapters, write_model
from lorakeet.engine.config import EngineConfig
from lorakeet.engine.engine import Engine
from lorakeet.engine.messages import AdapterRef


class Session:
    def __init__(
        self, folder: Path, import_seconds: float, plot: Path | None, tokenizer: str, shapes: list[str] | None
    ) -> None:
        self.tokenizer, self.shapes = tokenizer, shapes
        self.folder, self.plot, self._import_seconds = folder, plot, import_seconds
        self.start_seconds: float | None = None
        """With the imports. Only a run's first engine has one, since later ones find kernels compiled."""
        self.tables: dict[str, list[dict[str, object]]] = {}
        self.model = write_model(folder / "llama-8b", "llama-8b")
        self._driver: Driver | None = None
        self._config: EngineConfig | None = None
        gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} CPU cores"
        print(f"{gpu}, torch {torch.__version__}, Triton {triton.__version__}")

    def driver(self, model: Path | None = None, **settings: Any) -> Driver:
        """Ends the engine that runs, unless it is this one."""
        settings.setdefault("prefix_cache", False)
        config = EngineConfig(model=str(model or self.model), random_weights=True, **settings)
        if self._driver is None or config != self._config:
            self.stop()
            start, is_first = time.perf_counter(), self._config is None
            self._driver, self._config = Driver(Engine(config)), config
            self.start_seconds = self._import_seconds + time.perf_counter() - start if is_first else None
            gc.freeze()
        return self._driver

    def stop(self) -> None:
        if self._driver:
            self._driver.engine.close()
            del self._driver.engine
        self._driver = None
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()

    def adapters(
        self, count: int, rank: int = 16, model: Path | None = None, **form: bool
    ) -> list[AdapterRef]:
        return copies(write_adapters(model or self.model, [rank], **form), count)

    def table(self, title: str, *columns: str) -> Callable[..., None]:
        """Returns the function that adds a row."""
        rows = self.tables.setdefault(title, [])
        print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")

        def add(*cells: object) -> None:
            rows.append(dict(zip(columns, cells, strict=True)))
            print(f"| {' | '.join(map(_text, cells))} |", flush=True)

        return add


def _text(cell: object) -> str:
    if not isinstance(cell, float):
        return "" if cell is None else str(cell)
    return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.1f}" if abs(cell) >= 20 else f"{cell:.2f}"


def change(value: float, baseline: float) -> str:
    return f"{value / baseline - 1:+.1%}"
