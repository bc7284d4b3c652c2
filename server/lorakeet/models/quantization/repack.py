"""Cuts a rank's shards from quantized modules, and merges them into the weight of one `Linear`.

The work is done on the weights' own device, a few rows at a time, so that little memory is needed besides.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.common.errors import ModelError
from lorakeet.kernels.quantized import (
    FP8,
    FP8_MAX,
    Fp8Weight,
    Int4Weight,
    MixedWeight,
    Mxfp4Weight,
    Nf4Weight,
    QuantizedWeight,
    Weight,
    dequantize,
    pack_nibbles,
    to_fp8,
)
from lorakeet.models.quantization.formats import StoredMatrix
from lorakeet.models.quantization.schemes import ordered_group_size, shard_group_size
from lorakeet.models.shards import Shard, Stack

logger = logging.getLogger(__name__)

_CHUNK_SIZE = 1 << 23
"""Weights that are unpacked at once."""

Piece = Tensor | QuantizedWeight


def _row_chunks(part: Shard) -> Iterator[range]:
    step = max(_CHUNK_SIZE // part.shape[1], 1)
    return (part.rows[first : first + step] for first in range(0, len(part.rows), step))


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Always a copy, so that nothing refers to a mapped file."""
    if tensors[0].dtype == FP8:
        return torch.cat([tensor.view(torch.uint8) for tensor in tensors], dim).view(FP8)
    return torch.cat(list(tensors), dim)


def quantize_shard(part: Shard, read_rows: Callable[[range], Tensor]) -> Fp8Weight:
    """FP8 with a scale for each output. It spans the whole row, so any number of ranks gives the same."""
    values, scales = [], []
    for rows in _row_chunks(part):
        weight = read_rows(rows).float()
        scale = (weight.abs().amax(1, keepdim=True) / FP8_MAX).clamp_(min=torch.finfo(torch.float32).tiny)
        values.append(to_fp8(weight[:, part.columns.start : part.columns.stop] / scale))
        scales.append(scale.T)
    shape = len(part.rows), len(part.columns)
    shard = Fp8Weight(shape=shape, values=_joined(values, 0), scales=_joined(scales, 1), group_size=shape[1])
    if not shard.scales.is_meta and not shard.scales.isfinite().all():
        raise ModelError(f"the model's {part.module}.weight holds NaN or infinity")
    return shard


def _sorted_by_group(group_index: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """`Int4Weight.input_order`, and the checkpoint's group for each run of `group_size` columns in it."""
    groups, columns = group_index.sort(stable=True)
    counts = groups.bincount()
    padding = -counts % group_size
    order = torch.full((len(columns) + int(padding.sum()),), -1, dtype=torch.int32)
    order[torch.arange(len(columns)) + (padding.cumsum(0) - padding)[groups]] = columns.int()
    return order, torch.repeat_interleave((counts + padding) // group_size)


def _needs_order(stored: StoredMatrix, is_expert: bool) -> bool:
    """The experts of a layer must agree, so for them the config decides."""
    if stored.group_index is None or len(stored.scales) == 1:
        return False
    in_order = torch.arange(len(stored.group_index)) // stored.group_size
    return (is_expert and stored.scheme.act_order) or not torch.equal(stored.group_index, in_order)


def cut_shard(
    stored: StoredMatrix, part: Shard, is_expert: bool, dtype: torch.dtype, device: torch.device
) -> QuantizedWeight:
    """It has a scale for each output. `merge` thins those of FP8's blocks out."""
    kind, rows, columns, order = (
        stored.scheme.kind,
        slice(part.rows.start, part.rows.stop),
        part.columns,
        None,
    )
    if stored.group_index is not None and _needs_order(stored, is_expert):
        group_size = ordered_group_size(stored.group_size, part)
        order, groups = _sorted_by_group(stored.group_index[columns.start : columns.stop], group_size)
        order = order.to(device)
    else:
        group_size = shard_group_size(stored.group_size, part)
        groups = torch.arange(columns.start, columns.stop, group_size) // stored.group_size
    chunks = []
    for chunk in _row_chunks(part):
        codes = stored.read(chunk, columns, device)
        chunks.append(
            codes.view(FP8) if kind == "fp8" else pack_nibbles(codes if order is None else codes[:, order])
        )
    scale_dtype = {"fp8": torch.float32, "mxfp4": torch.uint8}.get(kind, dtype)
    scales = stored.scales[:, rows][groups].to(scale_dtype)
    if not scales.isfinite().all():
        raise ModelError(f"the scales of the model's {part.module} are too large for {scale_dtype}")
    fields: dict[str, Any] = {
        "shape": (len(part.rows), len(columns)),
        "values": _joined(chunks, 0),
        "scales": scales.to(device).contiguous(),
        "group_size": group_size,
    }
    if kind == "fp8":
        return Fp8Weight(**fields, quantize_activations=stored.scheme.quantize_activations)
    if kind == "int4":
        zeros = None if stored.zeros is None else stored.zeros[:, rows][groups].to(device).contiguous()
        return Int4Weight(**fields, zeros=zeros, input_order=order)
    return Mxfp4Weight(**fields) if kind == "mxfp4" else Nf4Weight(**fields)


def merge(stack: Stack, shards: Sequence[Piece], rows_per_scale: int, dtype: torch.dtype) -> Weight:
    """`shards` has one for each part of the stack. FP8's scales repeat for `rows_per_scale` rows."""
    if stack.quantizable:
        count = len(shards) // (stack.groups or 1)
        matrices = [
            _merge_rows(shards[first:][:count], rows_per_scale) for first in range(0, len(shards), count)
        ]
        if not stack.groups:
            return matrices[0][0] if len(matrices[0]) == 1 else MixedWeight(tuple(matrices[0]))
        experts = [piece for pieces in matrices for piece in pieces if isinstance(piece, QuantizedWeight)]
        is_whole = all(len(pieces) == 1 for pieces in matrices) and len(experts) == stack.groups
        if is_whole and len({expert.format for expert in experts}) == 1:
            return _stack_experts(experts)
        logger.warning(
            "%s and the experts beside it differ in format, so they are held in %s",
            stack.parts[0].module,
            dtype,
        )
    weight = torch.cat([dequantize(shard, dtype) for shard in shards])
    return weight.unflatten(0, (stack.groups, -1)) if stack.groups else weight


def _can_join(first: Piece, second: Piece) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    if first.format != second.format:
        return False
    orders = [piece.tensors.get("input_order") for piece in (first, second)]
    return orders[0] is None or orders[1] is None or orders[0].is_meta or torch.equal(orders[0], orders[1])


def _merge_rows(shards: Sequence[Piece], rows_per_scale: int) -> list[Piece]:
    """Neighbours of one format become one matrix."""
    runs: list[list[Any]] = []
    for shard in shards:
        if runs and _can_join(runs[-1][0], shard):
            runs[-1].append(shard)
        else:
            runs.append([shard])
    return [torch.cat(run) if isinstance(run[0], Tensor) else _join_rows(run, rows_per_scale) for run in runs]


def _join_rows(shards: list[QuantizedWeight], rows_per_scale: int) -> QuantizedWeight:
    first = shards[0]
    joined: dict[str, Any] = {
        name: _joined([shard.tensors[name] for shard in shards], 0 if name == "values" else 1)
        for name in first.tensors
        if name != "input_order" and len(shards) > 1
    }
    weight = replace(first, shape=(sum(map(len, shards)), first.shape[1]), **joined)
    if isinstance(weight, Fp8Weight) and rows_per_scale > 1:
        scales = weight.scales[:, ::rows_per_scale].contiguous()
        return replace(weight, scales=scales, rows_per_scale=rows_per_scale)
    return weight


def _stack_experts(experts: list[QuantizedWeight]) -> QuantizedWeight:
    """With activation order, row-parallel shards differ in their stored columns, and are padded."""
    stacked: dict[str, Any] = {}
    for name in experts[0].tensors:
        tensors = [expert.tensors[name] for expert in experts]
        dim = 0 if name in ("scales", "zeros") else -1
        size, fill = max(tensor.shape[dim] for tensor in tensors), -1 if name == "input_order" else 0
        for index, tensor in enumerate(tensors):
            if missing := size - tensor.shape[dim]:
                tensors[index] = functional.pad(
                    tensor, (0, missing) if dim else (0, 0, 0, missing), value=fill
                )
        stacked[name] = _joined([tensor[None] for tensor in tensors], 0)
    return replace(experts[0], shape=(len(experts), *experts[0].shape), **stacked)
