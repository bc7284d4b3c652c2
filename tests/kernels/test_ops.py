"""The options of the operations between the matmuls, in Triton against the PyTorch back end in float32."""

import dataclasses

import pytest
import torch

from lorakeet.kernels.backend import Activation, AttentionOptions, KVCache, Linear, Norm, Routing
from lorakeet.kernels.kv_cache import AttentionHeads
from lorakeet.kernels.pytorch.ops import TorchOps
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu
from tests.support.kernels import DEVICE, assert_close, backend_config, ragged_batch, random, with_saved_norms

GPU = DEVICE.type == "cuda"
DTYPE, TOLERANCE = (torch.float16, 5e-3) if GPU else (torch.float32, 1e-5)
SIZE = 2816 if GPU else 40
TINY = AttentionHeads(2, 1, 24, 0.3)


def both_ops(query_lens=(1, 1, 1), context_lens=(0, 0, 0), heads=TINY, window=0):
    """Every second sequence has an adapter with its own norms."""
    torch.manual_seed(0)
    batch = ragged_batch(query_lens, context_lens, window=window)
    batch, pool = with_saved_norms(batch, 2, max(SIZE, heads.num_heads * heads.head_dim))
    config, gpu = backend_config(heads, DTYPE, window, num_modules=2), Gpu.of(DEVICE, DTYPE)
    # In the interpreter, three SMs make decode split one sequence.
    backend = TritonBackend(config, dataclasses.replace(gpu, num_sms=max(gpu.num_sms, 3)), pool)
    return backend.prepare(batch), TorchOps(batch, config, backend.sampled_tokens, pool)


def norms(*sizes):
    return tuple(Norm(random(size), None, 1e-2, module) for module, size in enumerate(sizes))


def partials(*shape):
    return random(*shape, dtype=DTYPE)


# The model's heads, its window, the share of a head that RoPE turns, and its options.
ATTENTION = {
    "qwen3.5": (AttentionHeads(16, 4, 256, 1 / 16), 0, 4, {"gated": True}),
    "gemma-4 local": (AttentionHeads(32, 16, 256, 1 / 16), 40, 1, {"norm_values": True}),
    "gemma-4 global": (
        AttentionHeads(32, 4, 512, 1 / 32),
        0,
        1,
        {"norm_values": True, "kv": "values_from_keys"},
    ),
    "gemma-4 shared": (AttentionHeads(8, 2, 512, 1 / 32), 0, 1, {"norm_values": True, "kv": "shared"}),
    "gpt-oss": (AttentionHeads(64, 8, 64, 1 / 8), 128, 1, {"sinks": True}),
    "ministral-3": (AttentionHeads(32, 8, 128, 1 / 16), 0, 2, {"query_scales": True}),
    "olmo-3": (AttentionHeads(32, 32, 128, 1 / 16), 40, 1, {}),
    "gates and sinks": (AttentionHeads(8, 2, 96, 1 / 8), 0, 1, {"gated": True, "sinks": True}),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_each_kind_of_attention_gives_the_same_result_and_the_same_cache(name):
    heads, window, rotary_share, fields = ATTENTION[name]
    if not GPU:
        size = 96 if heads.head_dim == 96 else 24
        heads = AttentionHeads(*((4, 2) if name in ("olmo-3", "gpt-oss") else (2, 1)), size, size**-0.5)
    lengths = ([1, 1, 2, 300], [0, 3000, 0, 500]) if GPU else ([1, 1, 2], [0, 99, 20])
    triton, pytorch = both_ops(*lengths, heads, window)
    tensors = {"sinks": 2 + random(heads.num_heads), "query_scales": 1 + random(4096) / 4}
    options = AttentionOptions(**{field: tensors.get(field, value) for field, value in fields.items()})
    kv_parts = {"separate": 2, "values_from_keys": 1, "shared": 0}[options.kv]
    input_heads = (1 + options.gated) * heads.num_heads + kv_parts * heads.num_kv_heads
    qkv = partials(2, sum(lengths[0]), input_heads * heads.head_dim)
    angles, spans_heads = random(4096, heads.head_dim // rotary_share // 2), name == "olmo-3"
    counts = (heads.num_heads, heads.num_kv_heads) if spans_heads else (1, 1)
    qk_norms = norms(*(count * heads.head_dim for count in counts))
    cache = partials(*backend_config(heads, DTYPE).cache_specs[0].shape(512 if GPU else 24))
    results = []
    for ops, own_qkv, own_cache in (triton, qkv, cache.clone()), (pytorch, qkv.float(), cache.float()):
        kv_cache = KVCache(own_cache, 0)
        mean_squares = ops.qk_mean_squares(own_qkv, kv_cache) if spans_heads else None
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        out = ops.attention(own_qkv, cos_sin, kv_cache, qk_norms, options, mean_squares)
        results.append((out, own_cache.flatten(0, 3)))
    for actual, wanted in zip(*results, strict=True):
        assert_close(actual, wanted, TOLERANCE)


@pytest.mark.parametrize(
    ("num_updates", "has_norm", "has_update_norm", "scale"),
    [
        (2, True, True, 0.3),
        (1, False, True, None),
        (1, False, False, 2),
        (0, True, False, 0.3),
        (0, False, False, None),
    ],
)
def test_the_residual_can_be_scaled_and_left_without_a_norm(num_updates, has_norm, has_update_norm, scale):
    triton, pytorch = both_ops()
    updates, (norm, update_norm) = [partials(2, 3, SIZE) for _ in range(num_updates)], norms(SIZE, SIZE)
    arguments = (norm if has_norm else None, update_norm if has_update_norm else None, scale)
    wanted_residual = (residual := partials(3, SIZE)).to(torch.float32, copy=True)
    wanted = pytorch.add_norm([update.float() for update in updates], wanted_residual, *arguments)
    assert_close(triton.add_norm(updates, residual, *arguments), wanted, TOLERANCE)
    assert_close(residual, wanted_residual, TOLERANCE)


def test_an_mlp_and_its_experts_each_get_their_own_norm():
    triton, pytorch = both_ops()
    dense, experts, both = partials(2, 3, SIZE), partials(3, 4, SIZE).transpose(0, 1), norms(SIZE, SIZE)
    wanted = pytorch.sum_normed((dense.float(), experts.float()), both)
    assert_close(triton.sum_normed((dense, experts), both)[0], wanted[0], TOLERANCE)


def test_per_layer_inputs_are_normed_by_layer_and_multiply_an_activation():
    triton, pytorch = both_ops()
    num_layers, size = (42, 256) if GPU else (9, 12)
    projected, embedded = partials(2, 3, num_layers * size), partials(3, num_layers * size)
    (norm,), gate, gelu = norms(size), partials(2, 3, size), Activation("gelu_tanh", gated=False)
    inputs = triton.per_layer_inputs(projected, embedded, norm, 4)
    wanted = pytorch.per_layer_inputs(projected.float(), embedded.float(), norm, 4)
    assert_close(inputs, wanted, TOLERANCE)
    wanted_hidden = pytorch.activate(gate.float(), gelu, wanted[:, 5])
    assert_close(triton.activate(gate, gelu, inputs[:, 5]), wanted_hidden, TOLERANCE)


@pytest.mark.parametrize("num_experts", [5, 256])
def test_routing_scales_by_expert_and_takes_the_shared_experts_gate_for_no_expert(num_experts):
    triton, pytorch = both_ops()
    logits, scales = partials(2, 3, num_experts + 1), random(num_experts)
    logits[:, 1, :-1] -= 9  # The gate's logit is the largest, and every other is negative.
    routing = Routing(3, renormalize=True, scale=1.5, shared_gate=True)
    groups, weights = triton.route(logits, routing, scales)
    wanted_groups, wanted_weights = pytorch.route(logits.float(), routing, scales)
    assert groups.group_ids.tolist() == wanted_groups.group_ids.tolist()
    torch.testing.assert_close(weights, wanted_weights)
    shared = partials(2, 3, SIZE)
    wanted = pytorch.sigmoid_gate(shared.float(), logits.float())
    assert_close(triton.sigmoid_gate(shared, logits)[0], wanted[0], TOLERANCE)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_equal_or_nan_logits_gets_distinct_experts_among_many():
    logits = torch.tensor([1, torch.nan, -torch.inf], device=DEVICE).repeat(1, 200, 1).mT.contiguous()
    groups, _ = both_ops()[0].route(logits, Routing(3, renormalize=True, scale=1.0))
    assert groups.group_ids.tolist() == [0, 1, 2] * 3


@pytest.mark.parametrize("num_rows", [1, 3])
def test_experts_with_biases_and_a_clamped_activation_are_right_sorted_or_not(num_rows):
    triton, pytorch = both_ops([1] * num_rows, [0] * num_rows)
    size, num_experts = (2880, 32) if GPU else (24, 3)
    logits, x = partials(1, num_rows, num_experts), partials(num_rows, size)
    gate_up = (partials(num_experts, 2 * size, size) * size**-0.5, partials(num_experts, 2 * size))
    down = (partials(num_experts, size, size) * size**-0.5, partials(num_experts, size))
    results = []
    for ops, dtype in (dataclasses.replace(triton, lora=None), DTYPE), (pytorch, torch.float32):
        groups, weights = ops.route(logits.to(dtype), Routing(2, renormalize=True, scale=1.0))
        up_proj, down_proj = (
            Linear(weight.to(dtype), bias.to(dtype), (size,) * (bias.shape[1] // size), 0)
            for weight, bias in (gate_up, down)
        )
        hidden = ops.grouped_linear(x.to(dtype), up_proj, groups)
        hidden = ops.activate(hidden, Activation("clamped_silu", True, limit=1.2, alpha=1.702), weights)
        results.append(ops.grouped_linear(hidden, down_proj, groups, weights))
    assert_close(*results, TOLERANCE)
