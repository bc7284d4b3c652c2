"""Small transfers to the device, made by a kernel that reads pinned memory.

A copy engine takes its work in turn, so an ordinary copy of a step's tables would wait for milliseconds
behind an adapter's upload, and every running request with it.
"""

from collections import deque

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.triton.gpu import Gpu


@triton.jit(do_not_specialize=["count"])
def read_from_host(source: tl.tensor, target: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets, offsets < count), offsets < count)


class Transfers:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._unread: deque[tuple[torch.cuda.Event, Tensor]] = deque()

    def copy(self, source: Tensor, target: Tensor) -> Tensor:
        """Both are contiguous, with elements of four or eight bytes."""
        if not target.is_cuda:
            return target.copy_(source)
        while self._unread and self._unread[0][0].query():
            self._unread.popleft()
        words = source.view(torch.int32).pin_memory()
        if count := words.numel():
            self._gpu.launch(
                read_from_host, triton.cdiv(count, 256), words, target.view(torch.int32), count, 256
            )
            self._unread.append((torch.cuda.current_stream().record_event(), words))
        return target
