"""Every way in which the Triton back end multiplies and applies LoRA, against the PyTorch back end."""

import dataclasses

import pytest
import torch

from lorakeet.common.errors import ModelError
from lorakeet.kernels.backend import Activation, GraphKey, Linear, Routing
from lorakeet.kernels.batch import NO_ADAPTER
from lorakeet.kernels.pytorch.ops import TorchOps
from lorakeet.kernels.triton import lora_plan
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig
from lorakeet.kernels.triton.matmul import config_name
from tests.support import kernels
from tests.support.kernels import DEVICE, backend_config, ragged_batch

GPU = DEVICE.type == "cuda"
HIDDEN, RANKS = (3424, [1, 8, 13, 16, 72, 256]) if GPU else (168, [3, 16, 77])
GAIN = (3424 / HIDDEN) ** 0.5
"""Inputs are this much larger and base weights smaller, so that adapters of a narrow layer matter as much."""
DTYPE = torch.float16
GATED_DELTA = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
} | (
    {}
    if GPU
    else {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 3,
        "linear_key_head_dim": 10,
        "linear_value_head_dim": 12,
    }
)


def layout_of(folder, **config):
    return kernels.layout_of(folder, HIDDEN, **config)


def pool_of(layout, ranks):
    return kernels.pool_of(layout, ranks, DTYPE)


def linear_of(stack):
    sizes = tuple(len(part.rows) for part in stack.parts)
    weight = (torch.randn(sum(sizes), len(stack.parts[0].columns)) * 0.02 / GAIN).to(DEVICE, DTYPE)
    if stack.groups:
        return Linear(
            weight.unflatten(0, (stack.groups, -1)), None, sizes[: len(sizes) // stack.groups], stack.entry
        )
    return Linear(weight, torch.randn_like(weight[:, 0]).contiguous(), sizes, stack.entry)


def both_ops(layout, pool, adapters, query_lens, graph=None, configs=None):
    batch = ragged_batch(query_lens, [0] * len(query_lens), *map(list, zip(*adapters, strict=True)))
    gpu, config = Gpu.of(DEVICE, DTYPE), backend_config(layout.heads, DTYPE, num_modules=layout.entries)
    backend = TritonBackend(config, dataclasses.replace(gpu, configs=gpu.configs | (configs or {})), pool)
    return backend.prepare(batch, graph), TorchOps(batch, config, backend.sampled_tokens, pool)


@pytest.mark.parametrize(
    ("way", "num_modules"),
    [
        *(
            (way, 3)
            for way in ["eager", "prefill", "high rank", "two streams", "fused", "fused, few", "no LoRA"]
        ),
        *((way, 6) for way in ["high rank", "fused, few"]),
        *(
            pytest.param(way, 6, marks=pytest.mark.gpu)
            for way in ["eager", "prefill", "two streams", "fused"]
        ),
    ],
)
def test_a_matmul_with_adapters_of_mixed_ranks_is_right(tmp_path, way, num_modules, monkeypatch):
    monkeypatch.setattr(lora_plan, "HIGH_RANK_MIN_ROWS", 0 if way == "high rank" else 1 << 20)
    layout = layout_of(tmp_path, **(GATED_DELTA if num_modules == 6 else {}))
    stack = next(stack for stack in layout.stacks.values() if len(stack.parts) == num_modules)
    pool, adapters = pool_of(layout, [*RANKS[1:], 139] if way == "high rank" else RANKS)
    adapters = [(NO_ADAPTER, 0)] * 2 + ([] if way == "no LoRA" else [adapters[0]] * 18 + adapters[1:])
    query_lens = [1] * (len(adapters) - 1) + [250 if way in ("prefill", "high rank") else 1]
    linear, num_rows, graph, configs = linear_of(stack), sum(query_lens), None, None
    if load := {"two streams": "many", "fused": "many", "fused, few": "few", "no LoRA": "base"}.get(way):
        graph = GraphKey(32, load, False)
        config = None if way == "two streams" else LaunchConfig(block_n=64, block_k=32, programs_per_sm=8)
        configs = {config_name(Gpu.of(DEVICE, DTYPE), graph, linear): config}
    triton, pytorch = both_ops(layout, pool, adapters, query_lens, graph, configs)
    x = torch.randn(32 if graph else num_rows, HIDDEN).to(linear.weight) * GAIN

    partials, wanted = triton.linear(x, linear)[:, :num_rows], pytorch.linear(x[:num_rows], linear)[0]
    assert (len(partials) > 1) == bool(graph)
    assert (way == "high rank") == bool(triton.lora and triton.lora.tiling == lora_plan.HIGH_RANK)
    torch.testing.assert_close(partials.float().sum(0), wanted.float(), atol=8e-3, rtol=2e-3)
    if way != "no LoRA":
        assert (wanted - torch.addmm(linear.bias, x[:num_rows], linear.weight.T))[2:].abs().amax(
            1
        ).min() > 0.012


def test_more_modules_in_one_matrix_than_the_kernels_take_are_refused(tmp_path):
    layout = layout_of(tmp_path)
    triton, _ = both_ops(layout, pool_of(layout, [1])[0], [(0, 1)], [1])
    weight = torch.ones(7, HIDDEN, dtype=DTYPE, device=DEVICE)
    with pytest.raises(ModelError, match="7 linear modules"):
        triton.linear(weight[:1], Linear(weight, None, (1,) * 7, 0))


@pytest.mark.parametrize(("ranks", "function"), [([3, 16, 13], "silu"), ([8, 64, 43], "gelu_tanh")])
def test_an_mlp_with_lora_fused_into_its_activation_is_right(tmp_path, ranks, function):
    layout, activation = layout_of(tmp_path), Activation(function, gated=True)
    pool, adapters = pool_of(layout, ranks)
    triton, pytorch = both_ops(layout, pool, [adapters[0], (NO_ADAPTER, 0), *adapters[1:]], [1, 70, 130, 60])
    up, down = linear_of(layout.stacks[0, "up"]), linear_of(layout.stacks[0, "down"])
    (
        down.weight.zero_(),
        down.bias.zero_(),
    )  # All that is left of the output has passed through the fused kernel.
    x = torch.randn(261, HIDDEN).to(up.weight) * GAIN
    wanted = pytorch.mlp(x, up, down, activation)[0].float()
    errors = (triton.mlp(x, up, down, activation)[0] - wanted).norm(dim=1)
    assert (errors <= 4e-3 * wanted.norm(dim=1)).all()
    hidden_without_lora = pytorch.activate(torch.addmm(up.bias, x, up.weight.T)[None], activation)
    effects = (pytorch.linear(hidden_without_lora, down)[0] - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert effects.nanmedian() > 0.03


@pytest.mark.parametrize(("num_rows", "is_sorted"), [(1, False), (2, False), (5, True)])
def test_experts_with_adapters_are_right_sorted_or_not(tmp_path, num_rows, is_sorted):
    experts = {
        "model_type": "qwen3_moe",
        "num_experts": 32,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
    }
    layout = layout_of(tmp_path, **experts)
    pool, adapters = pool_of(layout, [19, 8])
    adapters = [adapters[0], adapters[1], adapters[1], adapters[1], (NO_ADAPTER, 0)][:num_rows]
    triton, pytorch = both_ops(layout, pool, adapters, [1] * num_rows)
    linear, logits = linear_of(layout.stacks[0, "experts_up"]), torch.randn(1, num_rows, 32).to(DEVICE, DTYPE)
    x = torch.randn(num_rows, HIDDEN).to(linear.weight) * GAIN
    (groups, weights), (wanted_groups, wanted_weights) = (
        ops.route(logits, Routing(2, True, 1.0)) for ops in (triton, pytorch)
    )
    assert (groups.sorted_pairs is not None) == is_sorted
    torch.testing.assert_close(weights, wanted_weights)
    wanted = pytorch.grouped_linear(x, linear, wanted_groups)
    torch.testing.assert_close(triton.grouped_linear(x, linear, groups), wanted, atol=8e-3, rtol=2e-3)
    assert (wanted[0, 0] - linear.weight[groups.group_ids[0]] @ x[0]).abs().max() > 0.03
