"""The parts of the loaded base model that packing an adapter reads."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorakeet.adapters.factors import LoraWeights
from lorakeet.common.errors import AdapterError, ModelError
from lorakeet.kernels.backend import Linear
from lorakeet.kernels.quantized import MixedWeight, dequantize
from lorakeet.models.shards import Stack
from lorakeet.models.weights import Weights

_CHUNK_SIZE = 1 << 22
"""Quantized weights that are dequantized at once: the server runs meanwhile, with little memory to spare."""


@dataclass(frozen=True)
class BaseModelView:
    weights: Weights
    linears: dict[int, Linear] = field(default_factory=dict)
    """By the index of each one's first entry in an adapter's table."""
    stream: torch.cuda.Stream | None = None
    """A side stream, so that this work does not queue behind the engine's steps."""

    def squared_row_norms(self, stack: Stack, modules: dict[str, LoraWeights]) -> Tensor:
        """DoRA's squared row norms of W + scaling * B @ A, on this rank's shard. 1 for rows with no LoRA."""
        weight = self.linears[stack.entry].weight
        if stack.transposed:
            assert isinstance(weight, Tensor)
            weight = weight.mT
        squared_norms, first_row, device = [], 0, self.stream.device if self.stream else "cpu"
        with self._on_side_stream():
            for part in stack.parts:
                group, start = divmod(first_row, weight.shape[-2])
                first_row += len(part.rows)
                if not (lora := modules.get(part.module)):
                    squared_norms.append(torch.ones(len(part.rows), device=device))
                    continue
                matrix = weight[group] if stack.groups and not isinstance(weight, MixedWeight) else weight
                lora_a = lora.lora_a.slice(range(lora.rank), part.columns).load()
                lora_b = lora.lora_b.rows(part.rows).load()
                if isinstance(matrix, Tensor):
                    shard = matrix[start : start + len(part.rows)]
                    squared_norms.append(squared_row_norms(shard, lora_a, lora_b, lora.scaling))
                    continue
                for chunk in lora_b.split(max(_CHUNK_SIZE // len(part.columns), 1)):
                    shard = dequantize(matrix, torch.float32, slice(start, start := start + len(chunk)))
                    squared_norms.append(squared_row_norms(shard, lora_a, chunk, lora.scaling))
            return torch.cat(squared_norms).cpu()

    def bias(self, stack: Stack) -> Tensor | None:
        bias = self.linears[stack.entry].bias
        with self._on_side_stream():
            return None if bias is None else bias.cpu().float()

    def read_rows(self, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
        """From the checkpoint, since a rank holds only its shard of the embedding and the LM head."""
        try:
            return self.weights.read_rows(name, shape, rows)
        except ModelError as error:
            raise AdapterError(f"it needs {name} from the base model, but {error}") from error

    def _on_side_stream(self) -> AbstractContextManager[object]:
        if self.stream is None:
            return nullcontext()
        # Any of the writer's threads may call this. A new thread's current device is GPU 0, where entering
        # a stream would create a CUDA context of about 500 MB.
        torch.cuda.set_device(self.stream.device)
        return torch.cuda.stream(self.stream)


def squared_row_norms(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scaling: float) -> Tensor:
    """The squared row norms of weight + scaling * lora_b @ lora_a, without materializing that matrix."""
    a, b = lora_a.to(weight.device), lora_b.to(weight.device).float() * scaling
    cross_term = (weight @ a.to(weight.dtype).T).float()
    base_term = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
    a = a.float()
    return torch.add(base_term, (torch.addmm(cross_term, b, a @ a.T, beta=2) * b).sum(1))
