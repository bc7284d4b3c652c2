"""The layouts of quantized weights in memory, and what their numbers mean.

Every checkpoint format is repacked into one of these as it loads (`models.quantization`). `dequantize`
defines each layout: a back end's `linear` must give x @ dequantize().T, by whatever route.

Below, N is a matrix's outputs and K its inputs. For a grouped matmul, every tensor has one more dimension in
front, for the experts. All tensors are contiguous.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
MXFP4_MAX_EXPONENT = 32
"""Of a scale. A GPU's kernels use the rest of bfloat16's range to unpack with one multiplication."""
NF4_VALUES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


RUN = 64
"""4-bit codes are packed in runs of this many columns."""


def pack_nibbles(codes: Tensor) -> Tensor:
    """From [..., K] of 0 to 15, to int16 [..., K / 4], with K padded to a whole run.

    A run is 16 words, and nibble p of each holds one of the columns 16p to 16p + 15, in the order
    0, 1, 8, 9, 2, 3, 10, 11 and so on. One shift and mask of a thread's 8 bytes then gives the columns
    that the tensor cores take from that thread.
    """
    runs = functional.pad(codes, (0, -codes.shape[-1] % RUN)).short().unflatten(-1, (-1, 4, 16))
    first, second, third, fourth = runs.unbind(-2)
    words = torch.unflatten(first | second << 4 | third << 8 | fourth << 12, -1, (2, 4, 2))
    return words.transpose(-3, -2).flatten(-4)


def unpack_nibbles(words: Tensor) -> Tensor:
    """int16, with the padding."""
    runs = words.unflatten(-1, (-1, 4, 2, 2)).transpose(-3, -2).flatten(-3)
    return torch.stack([runs, runs >> 4, runs >> 8, runs >> 12], dim=-2).bitwise_and_(15).flatten(-3)


@cache
def _table(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)


def _look_up(words: Tensor, values: tuple[float, ...]) -> Tensor:
    codes = unpack_nibbles(words)
    return _table(values, words.device).index_select(0, codes.flatten().int()).view(codes.shape)


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight(ABC):
    """Like a tensor, it has a `shape` and a length, and indexing it gives one expert's matrix."""

    shape: tuple[int, ...]
    """[N, K], or [experts, N, K]."""
    values: Tensor
    scales: Tensor
    """[groups, N], so that a tile's scales for one group are adjacent."""
    group_size: int
    """Consecutive columns of `values` that share a scale. It can be any number, and the last group may be
    short. With one scale for each output, it is K."""

    @abstractmethod
    def _dequantize(self, rows: slice) -> Tensor:
        """In float32, perhaps with more columns than K."""

    def dequantize(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """The matrix that this stands for, or some of its outputs."""
        return self._dequantize(rows)[..., : self.shape[-1]].to(dtype)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By field."""
        found = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in found.items() if isinstance(value, Tensor)}

    @property
    def format(self) -> tuple[object, ...]:
        """Everything but its sizes and values. Weights of one format can be merged, and share kernels."""
        own = (getattr(self, field.name) for field in fields(self) if field.name != "shape")
        return type(self), *(value.dtype if isinstance(value, Tensor) else value for value in own)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> Self:
        own: dict[str, Any] = {name: tensor[expert] for name, tensor in self.tensors.items()}
        return replace(self, shape=self.shape[1:], **own)

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        return replace(self, **moved)

    def _scaled(self, values: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        """(values - zeros) * scales, padded to whole groups. `values` is float32, and may be overwritten."""
        if padding := scales.shape[-2] * self.group_size - values.shape[-1]:
            values = functional.pad(values, (0, padding))
        groups = values.unflatten(-1, (-1, self.group_size))
        if zeros is not None:
            groups.sub_(zeros.mT.float().contiguous()[..., None])
        groups.mul_(scales.mT.float().contiguous()[..., None])
        return values


@dataclass(frozen=True, kw_only=True)
class Fp8Weight(QuantizedWeight):
    """w[n, k] = values[n, k] * scales[k // group_size, n // rows_per_scale]

    `values` is float8_e4m3fn [N, K], and `scales` float32 [ceil(K / group_size), ceil(N / rows_per_scale)].
    Scales by tensor are repeated for each output, since merged modules each have their own.
    """

    rows_per_scale: int = 1
    """128 for 128 x 128 blocks, or a divisor where merged modules or shards start inside a block."""
    quantize_activations: bool = True
    """A GPU with FP8 arithmetic may round x to FP8, with a scale for each row and group."""

    def _dequantize(self, rows: slice) -> Tensor:
        blocks = torch.arange(self.shape[-2], device=self.scales.device)[rows] // self.rows_per_scale
        return self._scaled(from_fp8(self.values[..., rows, :], torch.float32), self.scales[..., blocks])


@dataclass(frozen=True, kw_only=True)
class Int4Weight(QuantizedWeight):
    """w[n, k] = (code[n, k] - zeros[k // group_size, n]) * scales[k // group_size, n]

    `values` is from `pack_nibbles`, and `scales` is in the model's dtype.
    """

    zeros: Tensor | None = None
    """uint8 [groups, N]. None if all are 8, as in symmetric quantization."""
    input_order: Tensor | None = None
    """For GPTQ's activation order: int32 [stored columns]. The columns are stored sorted by group, and stored
    column j multiplies x[:, input_order[j]]. A row-parallel shard holds only part of each group, so its
    groups are padded with columns of -1, which multiply 0. There are then more stored columns than K."""

    def _dequantize(self, rows: slice) -> Tensor:
        codes = unpack_nibbles(self.values[..., rows, :]).float()
        if self.zeros is None:
            stored = self._scaled(codes.sub_(8), self.scales[..., rows])
        else:
            stored = self._scaled(codes, self.scales[..., rows], self.zeros[..., rows])
        if self.input_order is None:
            return stored
        positions = self.input_order.argsort()[..., None, -self.shape[-1] :]
        return stored.gather(-1, positions.expand(*stored.shape[:-1], -1))


@dataclass(frozen=True, kw_only=True)
class Mxfp4Weight(QuantizedWeight):
    """w[n, k] = E2M1_VALUES[code[n, k]] * 2 ** (scales[k // group_size, n] - 127)

    `values` is from `pack_nibbles`, and `scales` is uint8. A group is 32 columns, or a divisor of that where
    a shard starts inside one.
    """

    def _dequantize(self, rows: slice) -> Tensor:
        scales = (self.scales[..., rows].float() - 127).exp2()
        return self._scaled(_look_up(self.values[..., rows, :], E2M1_VALUES), scales)


@dataclass(frozen=True, kw_only=True)
class Nf4Weight(QuantizedWeight):
    """w[n, k] = NF4_VALUES[code[n, k]] * scales[k // group_size, n]

    `values` is from `pack_nibbles`, and `scales` is in the model's dtype.
    """

    def _dequantize(self, rows: slice) -> Tensor:
        return self._scaled(_look_up(self.values[..., rows, :], NF4_VALUES), self.scales[..., rows])


@dataclass(frozen=True)
class MixedWeight:
    """Merged modules that differ in format, as where a checkpoint leaves one of them unquantized.

    Their outputs follow one another. A grouped matmul never has one of these.
    """

    pieces: tuple[Tensor | QuantizedWeight, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.pieces[0].shape[1]

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    def __len__(self) -> int:
        return sum(map(len, self.pieces))


Weight = Tensor | QuantizedWeight | MixedWeight
"""A tensor is an unquantized weight, in the model's dtype."""


def format_of(weight: Weight) -> tuple[object, ...]:
    if isinstance(weight, MixedWeight):
        return tuple(map(format_of, weight.pieces))
    return () if isinstance(weight, Tensor) else weight.format


def dequantize(weight: Weight, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
    """Any weight as a plain matrix, or a range of its outputs."""
    if isinstance(weight, Tensor):
        return weight[..., rows, :].to(dtype)
    if isinstance(weight, QuantizedWeight):
        return weight.dequantize(dtype, rows)
    (start, stop, _), parts = rows.indices(len(weight)), []
    for piece in weight.pieces:
        if start < len(piece) and stop > 0:
            parts.append(dequantize(piece, dtype, slice(max(start, 0), stop)))
        start, stop = start - len(piece), stop - len(piece)
    return torch.cat(parts)


def to_fp8(values: Tensor) -> Tensor:
    """Rounds to nearest, and saturates where a plain cast would give NaN."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def from_fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    """torch's own cast is not vectorized on a CPU, so there the bits move into a float16. NaN gives 480."""
    if not values.is_cpu:
        return values.to(dtype)
    bits = values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).to(dtype).mul_(256)
