"""How each checkpoint format stores a quantized matrix of N outputs and K inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec
import torch
from torch import Tensor

from lorakeet.common.errors import ModelError
from lorakeet.kernels.quantized import FP8, MXFP4_MAX_EXPONENT, NF4_VALUES, to_fp8
from lorakeet.models.quantization.schemes import Method, Scheme

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of an int32 that holds each of its 8 outputs."""


@dataclass(frozen=True, kw_only=True)
class StoredMatrix:
    """One whole module, in whatever format. Its weights are read a part at a time."""

    scheme: Scheme
    read: Callable[[range, range, torch.device], Tensor]
    """Some outputs and inputs, on a device, as uint8: the bits of FP8 values, or one 4-bit code in each."""
    scales: Tensor
    """[groups, N]"""
    group_size: int
    zeros: Tensor | None = None
    """[groups, N]"""
    group_index: Tensor | None = None
    """[K]: each input's group."""


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, shape: tuple[int, ...] | None, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """A whole tensor, mapped from its file. It must exist, and have one of `dtypes` and this shape."""


def _slice(part: range) -> slice:
    return slice(part.start, part.stop)


def _nibbles(packed: Tensor) -> Tensor:
    """Unpacks the last dimension of any integers, from the lowest nibble up."""
    octets = packed.flatten().contiguous().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=-1).view(*packed.shape[:-1], -1)


def _read_nibbles(packed: Tensor, rows: range, columns: range, device: torch.device) -> Tensor:
    """`packed` is [rows, words], with any strides. Only the words that hold `columns` are read."""
    per_word = 2 * packed.element_size()
    words = packed[_slice(rows), columns.start // per_word : -(-columns.stop // per_word)]
    words = words.to(device) if words.stride(1) == 1 else words.T.to(device).T  # The device transposes it.
    return _nibbles(words)[:, columns.start % per_word :][:, : len(columns)]


@dataclass(frozen=True)
class _Module:
    tensors: Tensors
    name: str
    shape: tuple[int, int]
    scheme: Scheme

    @property
    def group_size(self) -> int:
        return self.scheme.group_size or self.shape[1]

    @property
    def num_groups(self) -> int:
        return -(-self.shape[1] // self.group_size)

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.tensors

    def take(self, suffix: str, shape: tuple[int, ...] | None, *dtypes: torch.dtype) -> Tensor:
        return self.tensors.take(f"{self.name}.{suffix}", shape, dtypes)

    def scales(self, suffix: str, shape: tuple[int, ...] | None) -> Tensor:
        if not (scales := self.take(suffix, shape, *FLOATS)).isfinite().all():
            raise self.error(suffix, "holds NaN or infinity")
        return scales

    def group_index(self, suffix: str) -> Tensor | None:
        if not (self.scheme.act_order or self.has(suffix)):
            return None
        index = self.take(suffix, self.shape[1:], torch.int32, torch.int64).long()
        if not self.scheme.act_order and (index == -1).all():  # compressed-tensors' value for "not set".
            return None
        if index.min() < 0 or index.max() >= self.num_groups:
            raise self.error(suffix, f"names a group that is not one of its {self.num_groups}")
        return index

    def error(self, suffix: str, problem: str) -> ModelError:
        return ModelError(f"the model's {self.name}.{suffix} {problem}")


def _fp8(module: _Module, scale_name: str = "weight_scale") -> StoredMatrix:
    """`weight_scale_inv` multiplies too, whatever its name says."""
    weight, num_outputs = module.take("weight", module.shape, FP8).view(torch.uint8), module.shape[0]
    if rows := module.scheme.rows_per_scale:
        scales = module.scales(scale_name, (-(-num_outputs // rows), module.num_groups))
        scales = scales.repeat_interleave(rows, dim=0)[:num_outputs]
    elif (scales := module.scales(scale_name, None)).numel() == 1:
        scales = scales.reshape(1, 1).expand(num_outputs, 1)
    elif scales.shape != (num_outputs, 1):
        raise module.error(scale_name, f"is {list(scales.shape)}, but its config.json calls for one number")

    def read(rows: range, columns: range, device: torch.device) -> Tensor:
        bits = weight[_slice(rows), _slice(columns)].to(device)
        if bits.max() == 0xFF or bits.view(torch.int8).max() == 0x7F:
            raise module.error("weight", "holds NaN")
        return bits

    return StoredMatrix(scheme=module.scheme, read=read, scales=scales.T, group_size=module.group_size)


def _transformers_fp8(module: _Module) -> StoredMatrix:
    return _fp8(module, "weight_scale" if module.has("weight_scale") else "weight_scale_inv")


def _compressed_tensors(module: _Module) -> StoredMatrix:
    """INT4 is packed along the inputs, and its zero points along the outputs. Both are stored plus 8."""
    if module.scheme.kind == "fp8":
        return _fp8(module)
    (num_outputs, num_inputs), zeros = module.shape, None
    packed = module.take("weight_packed", (num_outputs, -(-num_inputs // 8)), torch.int32)
    if module.has("weight_shape"):
        shape = module.take("weight_shape", (2,), torch.int32, torch.int64).tolist()
        if tuple(shape) != module.shape:
            raise module.error("weight_shape", f"is {shape}, but its config.json calls for {[*module.shape]}")
    if module.scheme.has_zeros:
        words = module.take("weight_zero_point", (-(-num_outputs // 8), module.num_groups), torch.int32)
        zeros = _nibbles(words.T)[:, :num_outputs]
    return StoredMatrix(
        scheme=module.scheme,
        read=lambda rows, columns, device: _read_nibbles(packed, rows, columns, device),
        scales=module.scales("weight_scale", (num_outputs, module.num_groups)).T,
        group_size=module.group_size,
        zeros=zeros,
        group_index=module.group_index("weight_g_idx"),
    )


def _awq_nibbles(words: Tensor) -> Tensor:
    return torch.unflatten(_nibbles(words), 1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)


def _awq(module: _Module) -> StoredMatrix:
    """Weights and zero points are packed along the outputs."""
    num_outputs, num_inputs = module.shape
    packed = module.take("qweight", (num_inputs, -(-num_outputs // 8)), torch.int32)
    zeros = module.take("qzeros", (module.num_groups, packed.shape[1]), torch.int32)

    def read(rows: range, columns: range, device: torch.device) -> Tensor:
        words = packed[_slice(columns), rows.start // 8 : -(-rows.stop // 8)]
        return _awq_nibbles(words.to(device)).T[rows.start % 8 :][: len(rows)]

    return StoredMatrix(
        scheme=module.scheme,
        read=read,
        scales=module.scales("scales", (module.num_groups, num_outputs)),
        group_size=module.group_size,
        zeros=_awq_nibbles(zeros)[:, :num_outputs],
    )


def _gptq(module: _Module, zeros_offset: int) -> StoredMatrix:
    """Weights are packed along the inputs, and zero points along the outputs.

    Version 1 stores each zero point less one. GPTQModel subtracts that from whole words, so a zero point of 0
    borrows from its neighbour, and only adding to whole words undoes it.
    """
    num_outputs, num_inputs = module.shape
    packed = module.take("qweight", (-(-num_inputs // 8), num_outputs), torch.int32)
    words = module.take("qzeros", (module.num_groups, -(-num_outputs // 8)), torch.int32)
    zeros = _nibbles(words + zeros_offset)[:, :num_outputs]
    return StoredMatrix(
        scheme=module.scheme,
        read=lambda rows, columns, device: _read_nibbles(packed.T, rows, columns, device),
        scales=module.scales("scales", (module.num_groups, num_outputs)),
        group_size=module.group_size,
        zeros=zeros if module.scheme.has_zeros or (zeros != 8).any() else None,
        group_index=module.group_index("g_idx"),
    )


def _mxfp4(module: _Module) -> StoredMatrix:
    shape = module.shape[0], module.num_groups
    packed = module.take("blocks", (*shape, 16), torch.uint8).flatten(1)
    scales = module.take("scales", shape, torch.uint8)
    if (largest := int(scales.max())) == 0xFF:
        raise module.error("scales", "holds NaN")
    if largest - 127 > MXFP4_MAX_EXPONENT:
        raise module.error("scales", f"holds a scale above 2 ** {MXFP4_MAX_EXPONENT}")
    return StoredMatrix(
        scheme=module.scheme,
        read=lambda rows, columns, device: _read_nibbles(packed, rows, columns, device),
        scales=scales.T,
        group_size=module.group_size,
    )


class _QuantState(msgspec.Struct):
    blocksize: int
    shape: tuple[int, int]
    nested_blocksize: int = 0
    nested_offset: float = 0.0


def _nf4_state(module: _Module) -> _QuantState:
    name = "weight.quant_state.bitsandbytes__nf4"
    try:
        state = msgspec.json.decode(module.take(name, None, torch.uint8).numpy().tobytes(), type=_QuantState)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise module.error(name, f"cannot be read: {error}") from error
    if state.shape != module.shape:
        raise module.error("weight", f"is {[*state.shape]}, but its config.json calls for {[*module.shape]}")
    if state.blocksize < 1 or state.nested_blocksize < 0:
        raise module.error(name, "has a block size that is not positive")
    if not module.scales("weight.quant_map", (16,)).float().allclose(torch.tensor(NF4_VALUES), atol=4e-3):
        raise module.error("weight.quant_map", "is not NF4's")
    return state


def _nf4_scales(module: _Module, state: _QuantState) -> Tensor:
    """One for each block. With double quantization, they are 8-bit codes with scales of their own."""
    num_blocks = -(-math.prod(module.shape) // state.blocksize)
    if not (size := state.nested_blocksize):
        return module.scales("weight.absmax", (num_blocks,))
    codes = module.take("weight.absmax", (num_blocks,), torch.uint8)
    values = module.scales("weight.nested_quant_map", (256,)).float()[codes.int()]
    scales = module.scales("weight.nested_absmax", (-(-num_blocks // size),))
    return values * scales.repeat_interleave(size)[:num_blocks] + state.nested_offset


def _bitsandbytes(module: _Module) -> StoredMatrix:
    """The matrix is flattened, so a block may span rows. The first of two codes is the high nibble."""
    (num_outputs, num_inputs), state = module.shape, _nf4_state(module)
    packed = module.take("weight", None, torch.uint8, *FLOATS).flatten().view(torch.uint8)
    if len(packed) != (size := -(-num_outputs * num_inputs // 2)):
        raise module.error("weight", f"has {len(packed):,} bytes, but its config.json calls for {size:,}")
    group_size = math.gcd(state.blocksize, num_inputs)
    scales = _nf4_scales(module, state).repeat_interleave(state.blocksize // group_size)

    def read(rows: range, columns: range, device: torch.device) -> Tensor:
        first, count = rows.start * num_inputs, len(rows) * num_inputs
        octets = packed[first // 2 : -(-(first + count) // 2)].to(device)
        codes = _nibbles(octets << 4 | octets >> 4)[first % 2 :][:count]
        return codes.view(len(rows), -1)[:, _slice(columns)]

    return StoredMatrix(
        scheme=module.scheme,
        read=read,
        scales=scales[: num_outputs * num_inputs // group_size].view(num_outputs, -1).T,
        group_size=group_size,
    )


_READERS: dict[Method, Callable[[_Module], StoredMatrix]] = {
    "fp8": _transformers_fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": lambda module: _gptq(module, zeros_offset=0x11111111),
    "gptq_v2": lambda module: _gptq(module, zeros_offset=0),
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
}


def read_matrix(
    tensors: Tensors, module: str, shape: tuple[int, int], method: Method, scheme: Scheme
) -> StoredMatrix:
    return _READERS[method](_Module(tensors, module, shape, scheme))


def random_matrix(shape: tuple[int, int], scheme: Scheme) -> StoredMatrix:
    """For benchmarks. Its outputs are about as large as its inputs."""
    num_outputs, num_inputs = shape
    group_size = scheme.group_size or num_inputs
    scale_shape = -(-num_inputs // group_size), num_outputs
    scale = torch.tensor(num_inputs**-0.5 / {"fp8": 100, "int4": 4.3, "mxfp4": 3, "nf4": 0.5}[scheme.kind])
    if scheme.kind == "mxfp4":
        scale = (scale.log2() + 127).round().byte()

    def read(rows: range, columns: range, device: torch.device) -> Tensor:
        if scheme.kind == "fp8":
            return to_fp8(torch.randn(len(rows), len(columns), device=device).mul_(100)).view(torch.uint8)
        return torch.randint(1, 16, (len(rows), len(columns)), dtype=torch.uint8, device=device)

    # Merged modules have the same inputs, and so the same order.
    order = (
        torch.randperm(num_inputs, generator=torch.Generator().manual_seed(0)) if scheme.act_order else None
    )
    return StoredMatrix(
        scheme=scheme,
        read=read,
        scales=scale.expand(scale_shape),
        group_size=group_size,
        zeros=torch.tensor(8, dtype=torch.uint8).expand(scale_shape) if scheme.has_zeros else None,
        group_index=None if order is None else order // group_size,
    )
