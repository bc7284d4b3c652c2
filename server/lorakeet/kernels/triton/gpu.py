"""The GPU that the kernels run on, with its launch configs. Every launch goes through it."""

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
    """The compute capability, such as 90. It is 0 in Triton's interpreter."""
    num_sms: int
    configs: Table
    compiled: list[Any] | None = None
    """While this is a list, kernels are compiled and appended to it, and are not run."""

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> Self:
        if device.type != "cuda":
            return cls(0, 1, dict(DEFAULTS))
        properties = torch.cuda.get_device_properties(device)
        architecture = properties.major * 10 + properties.minor
        if tuned := read_table(path := tuned_file(properties.name)):
            logger.info("Launch configs come from %s", path)
        # IEEE float32 matmuls use no tensor cores, so the tuned configs do not apply to them.
        configs = dict(DEFAULTS) if dtype == torch.float32 else table_for(architecture) | tuned
        return cls(architecture, properties.multi_processor_count, configs)

    def config(self, name: str) -> LaunchConfig:
        config = self.configs[name]
        assert config
        return config

    def num_programs(self, config: LaunchConfig) -> int:
        return max(int(self.num_sms * config.programs_per_sm), 1)

    def launch(self, kernel: Any, grid: int, config: LaunchConfig | None = None, **arguments: object) -> None:
        """A kernel whose last parameter is PDL gets programmatic dependent launch, where the GPU has it."""
        if config:
            arguments.update(num_warps=config.num_warps, num_stages=config.num_stages, maxnreg=config.maxnreg)
        if kernel.arg_names[-1] == "PDL":
            arguments["PDL"] = arguments["launch_pdl"] = self.architecture >= 90
        compiled = kernel.run(grid=(grid,), warmup=self.compiled is not None, **arguments)
        if self.compiled is not None:
            self.compiled.append(compiled)

    @contextmanager
    def compile_only(self, threads: int) -> Iterator[None]:
        with ThreadPoolExecutor(threads, "compile") as pool:
            self.compiled = compiled = list[Any]()
            try:
                with triton.AsyncCompileMode(pool):
                    yield
            finally:
                self.compiled = None
            # Triton 3.6 runs the C compiler at the first launch of each signature. Do that in parallel too.
            kernels = [one.result() if isinstance(one, triton.FutureKernel) else one for one in compiled]
            distinct = {tuple(map(str, kernel.src.signature.values())): kernel for kernel in kernels}
            launcher = triton.runtime.driver.active.launcher_cls
            list(pool.map(lambda kernel: launcher(kernel.src, kernel.metadata), distinct.values()))
