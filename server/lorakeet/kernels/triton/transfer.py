"""Small host-to-device copies, made by a kernel that reads pinned memory.

The GPU's copy engine works in order. So an ordinary copy of a step's metadata would wait for milliseconds
behind an adapter's upload, and every running request would wait with it.
"""

from collections import deque
from itertools import accumulate

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from lorakeet.kernels.triton.gpu import Gpu

_BLOCK = 256


@triton.jit(do_not_specialize=["num_words"])
def copy_from_host(
    source_ptr: tl.tensor, target_ptr: tl.tensor, num_words: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program copies BLOCK words."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target_ptr + offsets, tl.load(source_ptr + offsets, offsets < num_words), offsets < num_words)


class Uploader:
    def __init__(self, gpu: Gpu, device: torch.device) -> None:
        self._gpu, self._device = gpu, device
        self._in_flight: deque[tuple[torch.cuda.Event, Tensor]] = deque()
        """Pinned buffers that are kept alive until the GPU has read them."""

    def upload(self, values: Tensor) -> Tensor:
        """`values` is contiguous, with elements of four or eight bytes."""
        words = values.view(torch.int32).flatten()
        return self.upload_tables({"": words.numpy()})[""].view(values.dtype).view(values.shape)

    def upload_tables(
        self, tables: dict[str, NDArray[np.int32]], buffer: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Copies them all with one launch, into `buffer` if one is given."""
        # Each table is aligned to 16 bytes: Triton would compile a kernel again for another alignment.
        starts = list(accumulate((-(-table.size // 4) * 4 for table in tables.values()), initial=0))
        host = torch.empty(starts[-1], dtype=torch.int32, pin_memory=self._device.type == "cuda")
        words = host.numpy()
        for start, table in zip(starts, tables.values(), strict=False):
            words[start : start + table.size] = table.ravel()
        target = torch.empty_like(host, device=self._device) if buffer is None else buffer[: len(host)]
        self._copy(host, target)
        # One call cuts them all, since each call of torch gives up the GIL. Every other piece is padding.
        bounds = [
            end
            for start, table in zip(starts, tables.values(), strict=False)
            for end in (start, start + table.size)
        ]
        pieces = target.tensor_split(bounds)[1::2]
        return {
            name: piece if table.ndim == 1 else piece.view(table.shape)
            for piece, (name, table) in zip(pieces, tables.items(), strict=True)
        }

    def _copy(self, host: Tensor, target: Tensor) -> None:
        if not target.is_cuda:
            target.copy_(host)
            return
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        assert len(target) == len(host)
        self._gpu.launch(
            copy_from_host,
            triton.cdiv(len(host), _BLOCK),
            source_ptr=host,
            target_ptr=target,
            num_words=len(host),
            BLOCK=_BLOCK,
        )
        self._in_flight.append((torch.cuda.current_stream().record_event(), host))


def padded(table: NDArray[np.int32], length: int | None, fill: int = 0) -> NDArray[np.int32]:
    """A table with the fixed number of rows that a CUDA graph expects.

    With no length, it is left as it is.
    """
    if length is None:
        return table
    whole = np.full((length, *table.shape[1:]), fill, np.int32)
    whole[: len(table)] = table
    return whole
