"""Every way in which the Triton back end multiplies, against the PyTorch one."""

import dataclasses
import json

import pytest
import torch

from lorakeet.engine.tuning.bench import random_adapter
from lorakeet.kernels.backend import GraphKey, Linear
from lorakeet.kernels.batch import NO_ADAPTER
from lorakeet.kernels.packed import UNIT
from lorakeet.kernels.pytorch.ops import TorchOps
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig
from lorakeet.kernels.triton.matmul import shape_name
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec
from tests.support.kernels import DEVICE, capacity, ragged_batch

GPU = DEVICE.type == "cuda"
HIDDEN, RANKS = (3424, [1, 8, 13, 16, 72, 256]) if GPU else (168, [3, 16, 77])
GAIN = (3424 / HIDDEN) ** 0.5
"""Inputs are this much larger and base weights smaller, so that adapters of a narrow layer matter as much."""


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    shape = {"hidden_size": HIDDEN, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": 8} | shape)
    )
    return Layout(read_spec(folder))


@pytest.mark.parametrize("way", ["in line", "prefill", "side by side", "riding", "own product alone"])
def test_a_product_with_adapters_of_mixed_ranks_is_right(layout, way):
    torch.manual_seed(0)
    dtype, stack = torch.float16, layout.stacks[0, "qkv"]
    packed = [random_adapter(layout, rank, dtype) for rank in RANKS]
    addresses = [sum(map(len, packed[:n])) // UNIT for n in range(len(packed))]
    pool = torch.cat(packed).to(DEVICE)
    owners = (
        [(NO_ADAPTER, 0)] * 2 + [(addresses[0], RANKS[0])] * 18 + list(zip(addresses, RANKS, strict=True))[1:]
    )
    if way == "own product alone":
        owners = owners[:2]
    counts = [1] * (len(owners) - 1) + [250 if way == "prefill" else 1]
    batch = ragged_batch(counts, [0] * len(counts), *map(list, zip(*owners, strict=True)))
    widths = tuple(len(part.rows) for part in stack.parts)
    weight = (torch.randn(sum(widths), HIDDEN) * 0.02 / GAIN).to(DEVICE, dtype)
    linear = Linear(weight, torch.randn_like(weight[:, 0]).contiguous(), widths, stack.entry)

    graph = (
        None
        if way in ("in line", "prefill")
        else GraphKey(32, "many" if batch.has_adapter else "base", False)
    )
    gpu = Gpu.of(DEVICE, dtype)
    if graph:
        shape = None if way == "side by side" else LaunchConfig(columns=64, depth=32, programs=8)
        gpu = dataclasses.replace(gpu, shapes=gpu.shapes | {shape_name(gpu, graph, linear): shape})
    room = capacity(layout.heads, dtype, modules=layout.entries)
    backend = TritonBackend(room, gpu, pool)
    x = torch.randn(32 if graph else sum(counts), HIDDEN).to(weight) * GAIN

    terms = backend.begin(batch, graph).linear(x, linear)[:, : sum(counts)]
    wanted = TorchOps(batch, room, backend.sampled_tokens, pool).linear(x[: sum(counts)], linear)[0]
    assert (len(terms) > 1) == bool(graph)
    torch.testing.assert_close(terms.float().sum(0), wanted.float(), atol=8e-3, rtol=2e-3)
    if batch.has_adapter:
        assert (wanted - torch.addmm(linear.bias, x[: sum(counts)], weight.T))[2:].abs().amax(1).min() > 0.012
