"""The card that the kernels run on. Every launch goes through it."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import triton

from lorakeet.kernels.triton.launch_config import (
    DEFAULTS,
    LaunchConfig,
    Table,
    read_table,
    table_for,
    tuned_file,
)

logger = logging.getLogger(__name__)


@dataclass
class Gpu:
    architecture: int
    num_sms: int
    shapes: Table
    compiled: list[Any] | None = None
    """While this is a list, kernels are only compiled, and noted in it."""

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> Self:
        if device.type != "cuda":
            return cls(0, 1, dict(DEFAULTS))
        gpu = torch.cuda.get_device_properties(device)
        architecture = gpu.major * 10 + gpu.minor
        if tuned := read_table(path := tuned_file(gpu.name)):
            logger.info("Launch shapes come from %s", path)
        # Exact float32 products use no tensor cores, so nothing that was measured holds for them.
        shapes = dict(DEFAULTS) if dtype == torch.float32 else table_for(architecture) | tuned
        return cls(architecture, gpu.multi_processor_count, shapes)

    def shape(self, name: str) -> LaunchConfig:
        shape = self.shapes[name]
        assert shape
        return shape

    def programs(self, shape: LaunchConfig) -> int:
        return max(int(self.num_sms * shape.programs), 1)

    def launch(
        self,
        kernel: Any,
        programs: int,
        *arguments: object,
        shape: LaunchConfig | None = None,
        **options: object,
    ) -> None:
        if shape:
            options.update(num_warps=shape.warps, num_stages=shape.stages, maxnreg=shape.registers)
        if kernel.arg_names[-1] == "PDL":
            options["PDL"] = options["launch_pdl"] = self.architecture >= 90
        ready = kernel.run(*arguments, grid=(programs,), warmup=self.compiled is not None, **options)
        if self.compiled is not None:
            self.compiled.append(ready)

    @contextmanager
    def compiling(self, threads: int) -> Iterator[None]:
        with ThreadPoolExecutor(threads, "compile") as pool:
            self.compiled = noted = list[Any]()
            try:
                with triton.AsyncCompileMode(pool):
                    yield
            finally:
                self.compiled = None
            # At a first launch, Triton 3.6 runs the C compiler for the kernel's signature, unless cached.
            kernels = [one.result() if isinstance(one, triton.FutureKernel) else one for one in noted]
            distinct = {tuple(map(str, kernel.src.signature.values())): kernel for kernel in kernels}
            launcher = triton.runtime.driver.active.launcher_cls
            list(pool.map(lambda kernel: launcher(kernel.src, kernel.metadata), distinct.values()))
