"""Every route by which the Triton back end multiplies a quantized weight, against the PyTorch back end."""

import dataclasses

import pytest
import torch

from lorakeet.kernels.backend import Activation, GraphKey, Linear, Norm, Routing
from lorakeet.kernels.batch import NO_ADAPTER
from lorakeet.kernels.pytorch.ops import TorchOps
from lorakeet.kernels.quantized import MXFP4_MAX_EXPONENT, MixedWeight
from lorakeet.kernels.triton import base_matmul, elementwise, matmul
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig
from lorakeet.kernels.triton.quantized import library
from lorakeet.kernels.triton.quantized.inputs import Fp8Input, to_fp8_input
from tests.support.kernels import (
    DEVICE,
    assert_close,
    backend_config,
    layout_of,
    pool_of,
    ragged_batch,
    random,
)
from tests.support.quantized import random_weight

GPU = DEVICE.type == "cuda"
# The interpreter cannot multiply bfloat16.
DTYPE, TOLERANCE = (torch.bfloat16, 1e-2) if GPU else (torch.float16, 2e-3)
HIDDEN = 2880 if GPU else 400
W8A8_TOLERANCE = 0.04
"""FP8 has three bits of mantissa, so rounding x changes a product by 2.7% in the root mean square."""

FORMATS = {
    "fp8": {"kind": "fp8", "group_size": 1 << 20},
    "fp8 blocks": {"kind": "fp8", "group_size": 128, "rows_per_scale": 128},
    "fp8 split blocks": {"kind": "fp8", "group_size": 16, "rows_per_scale": 8},
    "int4": {"kind": "int4", "group_size": 128},
    "int4 by channel": {"kind": "int4", "group_size": 1 << 20, "zeros": True},
    "int4 in activation order": {"kind": "int4", "group_size": 32, "zeros": True, "input_order": True},
    "int4 in odd groups": {"kind": "int4", "group_size": 9, "zeros": True},
    "mxfp4": {"kind": "mxfp4"},
    "mxfp4 split groups": {"kind": "mxfp4", "group_size": 8},
    "nf4": {"kind": "nf4", "group_size": 64},
}


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def weight_of(name, shape, dtype=DTYPE):
    fields = FORMATS[name] | {"group_size": min(FORMATS[name].get("group_size", 32), shape[-1])}
    weight = random_weight(shape=shape, dtype=dtype, **fields)
    if fields.get("input_order"):
        # As in a row-parallel shard, some stored columns are padding.
        padded = random_weight(shape=(*shape[:-1], shape[-1] + 24), dtype=dtype, **fields)
        weight = dataclasses.replace(padded, shape=shape, input_order=(padded.input_order - 24).clamp(min=-1))
    return weight.to(DEVICE)


def gpu_of(dtype=DTYPE, has_fp8=False):
    """The interpreter stands in for Ada, or for Ampere."""
    gpu = Gpu.of(DEVICE, dtype)
    if has_fp8 and GPU and gpu.architecture < 89:
        pytest.skip("needs a GPU with FP8 arithmetic")
    architecture = gpu.architecture or (89 if has_fp8 else 86)
    return Gpu(architecture, gpu.num_sms, gpu.configs)


def both_ops(layout, query_lens, gpu, graph=None, dtype=DTYPE, ranks=(16, 11)):
    """The first of several sequences has no adapter, and the others take turns."""
    pool, adapters = pool_of(layout, ranks or [1], dtype)
    chosen = [adapters[n % len(ranks)] if ranks else (NO_ADAPTER, 0) for n in range(len(query_lens))]
    if len(chosen) > 1:
        chosen[0] = (NO_ADAPTER, 0)
    batch = ragged_batch(query_lens, [0] * len(query_lens), *map(list, zip(*sorted(chosen), strict=True)))
    config = backend_config(layout.heads, dtype, num_modules=layout.entries)
    backend = TritonBackend(config, gpu, pool)
    return backend.prepare(batch, graph), TorchOps(batch, config, backend.sampled_tokens, pool)


def linear_of(stack, name, dtype=DTYPE, has_fp8=False):
    sizes, num_inputs = tuple(len(part.rows) for part in stack.parts), len(stack.parts[0].columns)
    sizes = sizes[: len(sizes) // (stack.groups or 1)]
    shape = (stack.groups, sum(sizes), num_inputs) if stack.groups else (sum(sizes), num_inputs)
    if name == "mixed":
        first, second, third = ((size, num_inputs) for size in sizes)
        plain = random(*second, dtype=dtype) * num_inputs**-0.5
        weight = MixedWeight((weight_of("fp8 blocks", first), plain, weight_of("int4", third)))
    else:
        weight = weight_of(name, shape, dtype)
    if not has_fp8:
        weight = without_w8a8(weight)
    return Linear(weight, random(*shape[:-1], dtype=dtype) / 4, sizes, stack.entry)


def without_w8a8(weight):
    if isinstance(weight, MixedWeight):
        return MixedWeight(tuple(map(without_w8a8, weight.pieces)))
    has_choice = hasattr(weight, "quantize_activations")
    return dataclasses.replace(weight, quantize_activations=False) if has_choice else weight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_dequantizing_gives_each_formats_own_values(name, dtype):
    torch.manual_seed(0)
    weight = weight_of(name, (20, 168), dtype)
    if "fp8" in name:
        codes = torch.arange(256, device=DEVICE)
        weight.values.view(torch.uint8).view(-1)[:254] = codes[codes % 128 != 127]  # All but NaN.
    if "mxfp4" in name and dtype != torch.float16:
        weight.scales[0, :2] = torch.tensor([127 + MXFP4_MAX_EXPONENT, 127 - 64])
    order = getattr(weight, "input_order", None)
    x = torch.empty(1, 168 if order is None else len(order), dtype=dtype, device=DEVICE)
    matrix = library.dequantize(gpu_of(dtype), weight, x)
    matrix = matrix if order is None else matrix[:, order.argsort()[-168:]]
    # NF4's table is rounded before it is scaled. And to bfloat16, the interpreter truncates.
    is_rounded_twice = name == "nf4" or ("fp8" in name and dtype == torch.bfloat16 and not GPU)
    tolerance = 1.5 * torch.finfo(dtype).eps * is_rounded_twice
    torch.testing.assert_close(matrix, weight.dequantize(dtype), rtol=tolerance, atol=0)


# The sequences' lengths, and the graph's LoRA load.
ROUTES = {
    "eager": ([1, 1, 3], None),
    "fused": ([1] * 5, "many"),
    "fused, few": ([1] * 2, "few"),
    "no LoRA": ([1] * 5, "base"),
    "two streams": ([1] * 5, "many"),
    "two streams, many rows": ([1] * 70, "many"),
    "row tiles": ([1, 140], None),
    "library": ([1, 270], None),
}
ON_CPU = [
    *((name, "fused" if index % 2 else "eager") for index, name in enumerate(FORMATS)),
    *(("int4 in activation order", route) for route in ["no LoRA", "two streams", "library"]),
    ("fp8", "fused, few"),
    ("fp8 blocks", "row tiles"),
    ("mixed", "two streams"),
    ("mixed", "library"),
]


def check_linear(tmp_path, name, route, has_fp8=False, dtype=DTYPE, hidden=HIDDEN):
    """Returns each row's error, over its norm."""
    layout, (query_lens, load) = layout_of(tmp_path, hidden), ROUTES[route]
    linear = linear_of(layout.stacks[0, "qkv"], name, dtype, has_fp8)
    gpu, num_rows = gpu_of(dtype, has_fp8), sum(query_lens)
    graph = load and GraphKey(-(-num_rows // 8) * 8, load, False)
    gpu.configs = {key: config for key, config in gpu.configs.items() if not key.startswith("matmul")}
    if not GPU:  # With its one SM, the interpreter would never split K.
        gpu.configs["unfused_4bit/16"] = LaunchConfig(block_n=64, block_k=64, programs_per_sm=8)
    if graph and "two streams" not in route:
        config = LaunchConfig(block_n=64, block_k=128 if GPU else 64, num_stages=4, programs_per_sm=8)
        for kind in "fp8", "4bit", "w8a8", "w8a8_blocks":
            gpu.configs[matmul.config_name(gpu, graph, linear, kind)] = config
    ranks = () if load == "base" else (16, 11)
    triton, pytorch = both_ops(layout, query_lens, gpu, graph, dtype, ranks)
    x = random(graph.batch_size if graph else num_rows, hidden, dtype=dtype)
    partials, wanted = triton.linear(x, linear)[:, :num_rows], pytorch.linear(x[:num_rows], linear)[0].float()
    if "fused" in route and name != "mixed":
        assert len(partials) > 2
    return (partials.float().sum(0) - wanted).norm(dim=1) / wanted.norm(dim=1)


@pytest.mark.parametrize(
    ("name", "route"),
    [
        (name, route) if (name, route) in ON_CPU else on_gpu(name, route)
        for name in [*FORMATS, "mixed"]
        for route in ROUTES
        if (name, route) in ON_CPU or name in ("fp8", "fp8 blocks", "int4", "nf4", "mixed")
    ],
)
def test_a_matmul_with_adapters_is_right(tmp_path, name, route):
    assert check_linear(tmp_path, name, route).max() < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "int4", "mxfp4", "nf4"])
def test_a_matmul_that_crowds_the_sms_is_right_every_time(name):
    """A race with the tensor cores shows only when several programs keep them busy."""
    gpu, weight = gpu_of(), without_w8a8(weight_of(name, (4096, 2048)))
    for num_rows in 16, 60, 130:
        x = random(num_rows, 2048, dtype=DTYPE)
        wanted = x.float() @ weight.dequantize(torch.float32).T
        for _ in range(20):
            out = base_matmul.multiply(gpu, x, Linear(weight, None, (4096,), 0))
            assert_close(out.float().sum(0), wanted, TOLERANCE)


@pytest.mark.parametrize("name", ["fp8 blocks", "int4 in activation order", on_gpu("nf4"), on_gpu("mxfp4")])
def test_a_matmul_is_right_in_float32(tmp_path, name):
    assert check_linear(tmp_path, name, "eager", dtype=torch.float32).max() < 1e-5


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("fp8", "fused"),
        ("fp8 blocks", "no LoRA"),
        ("fp8", "two streams, many rows"),
        ("fp8 blocks", "row tiles"),
        on_gpu("fp8 blocks", "fused"),
        on_gpu("fp8 blocks", "two streams, many rows"),
        *(on_gpu(name, "library") for name in ("fp8", "fp8 blocks", "mixed")),
    ],
)
def test_w8a8_errs_only_by_the_rounding_of_its_input(tmp_path, name, route):
    errors = check_linear(tmp_path, name, route, has_fp8=True)
    assert 0.01 < errors.min() < errors.max() < W8A8_TOLERANCE


def widened(x):
    """The rows that an `Fp8Input` stands for."""
    size = x.values_ptr.shape[1]
    return x.values_ptr.float() * x.scales_ptr.T.repeat_interleave(x.GROUP_SIZE.value or size, 1)[:, :size]


@pytest.mark.parametrize("name", ["fp8", "fp8 blocks"])
def test_each_kernel_that_rounds_an_input_scales_its_largest_element_to_448(tmp_path, name):
    size, gpu = 2200, gpu_of(has_fp8=True)
    weight, layout = weight_of(name, (16, size)), layout_of(tmp_path, HIDDEN)
    magnitudes = torch.logspace(-2, 2, size, device=DEVICE)
    x = (random(3, size) * magnitudes).to(DTYPE)
    x[1] = 0
    ops, _ = both_ops(layout, [3], gpu, ranks=())
    normed, activated = Fp8Input.empty(3, weight), Fp8Input.empty(3, weight)
    norm, gate_up = Norm(magnitudes, None, 1e-5, 0), torch.cat([x / 8, x / 8], 1)[None]
    cases = [
        (x, to_fp8_input(gpu, x, weight)),
        (elementwise.add_norm(gpu, ops.row_adapters, [], x, norm, None, None, normed), normed),
        (elementwise.activate(gpu, gate_up, Activation("silu", True), None, activated), activated),
    ]
    for wanted, rounded in cases:
        group_size = rounded.GROUP_SIZE.value or size
        for group, columns in enumerate(wanted.float().split(group_size, 1)):
            largest = columns.abs().amax(1)
            torch.testing.assert_close(rounded.scales_ptr[group, :3] * 448, largest, rtol=1e-2, atol=1e-7)
        smallest_step = widened(rounded._replace(values_ptr=torch.full_like(rounded.values_ptr, 2**-9)))
        assert ((widened(rounded)[:3] - wanted).abs() <= wanted.abs() / 15 + smallest_step[:3] + 1e-7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "fp8 blocks"])
def test_hopper_uses_torchs_fp8_matmul(name):
    gpu, weight = gpu_of(has_fp8=True), weight_of(name, (6144, 4096))
    if gpu.architecture != 90:
        pytest.skip("needs a Hopper GPU")
    assert library.has_scaled_mm(weight, DTYPE)
    x, bias = to_fp8_input(gpu, random(1001, 4096, dtype=DTYPE), weight), random(6144, dtype=DTYPE)
    wanted = widened(x)[:1001] @ weight.dequantize(torch.float32).T + bias
    assert_close(library.scaled_mm(x, weight, bias, DTYPE)[:1001], wanted, TOLERANCE)


@pytest.mark.parametrize(
    ("name", "query_lens", "has_fp8"),
    [("fp8 blocks", [1, 69], True), ("int4", [1, 270], False), on_gpu("fp8", [1, 270], True)],
)
def test_an_mlp_is_right_with_what_is_fused_into_its_activation(tmp_path, name, query_lens, has_fp8):
    layout, silu = (
        layout_of(tmp_path, HIDDEN, intermediate_size=2048 if GPU else 144),
        Activation("silu", True),
    )
    up, down = (linear_of(layout.stacks[0, stack], name, has_fp8=has_fp8) for stack in ("up", "down"))
    triton, pytorch = both_ops(layout, query_lens, gpu_of(has_fp8=has_fp8), ranks=(16,))
    x = random(sum(query_lens), HIDDEN, dtype=DTYPE)
    out, wanted = triton.mlp(x, up, down, silu).float().sum(0), pytorch.mlp(x, up, down, silu)[0]
    assert_close(out, wanted, 2 * (W8A8_TOLERANCE if has_fp8 else TOLERANCE))


EXPERTS_ON_CPU = [
    *((name, rows) for name in ("mxfp4", "int4 in activation order") for rows in (1, 3)),
    ("fp8", 1),
    ("fp8 blocks", 3),
    ("fp8 blocks", 50),
]


@pytest.mark.parametrize(
    ("name", "num_rows"),
    [
        (name, rows) if (name, rows) in EXPERTS_ON_CPU else on_gpu(name, rows)
        for name in ["fp8", "fp8 blocks", "int4 in activation order", "mxfp4", "mxfp4 split groups", "nf4"]
        for rows in (1, 3, 30, 50, 300)
    ],
)
def test_experts_with_adapters_are_right_sorted_or_not(tmp_path, name, num_rows):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 704 if GPU else 20}
    layout = layout_of(tmp_path, HIDDEN, model_type="qwen3_moe", **experts)
    has_fp8 = "fp8" in name and num_rows >= 50
    linear = linear_of(layout.stacks[0, "experts_up"], name, has_fp8=has_fp8)
    query_lens = [1, num_rows - 1] if num_rows > 1 else [1]
    gpu = gpu_of(has_fp8=has_fp8)
    if not GPU:  # With its one SM, the interpreter would never split K.
        gpu.configs["grouped_4bit/1"] = LaunchConfig(block_n=64, block_k=64, programs_per_sm=8)
    triton, pytorch = both_ops(layout, query_lens, gpu, ranks=(11,))
    x, logits = random(num_rows, HIDDEN, dtype=DTYPE), random(1, num_rows, 3)
    out, wanted = (
        ops.grouped_linear(x, linear, ops.route(logits, Routing(2, True, 1.0))[0])
        for ops in (triton, pytorch)
    )
    assert len(out) > 1 or not (name == "mxfp4" and num_rows == 1)
    assert_close(out.float().sum(0), wanted[0], 1.25 * W8A8_TOLERANCE if has_fp8 else TOLERANCE)


@pytest.mark.parametrize("size", [72, 18], ids=["at a word", "inside a word"])
@pytest.mark.parametrize("num_rows", [1, 7])
def test_each_output_gets_its_own_mxfp4_scale_wherever_the_second_module_starts(tmp_path, num_rows, size):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": size}
    layout, gpu = layout_of(tmp_path, HIDDEN, model_type="qwen3_moe", **experts), gpu_of()
    linear = linear_of(layout.stacks[0, "experts_up"], "mxfp4")
    for rows in 1, 16:
        gpu.configs[f"grouped_4bit/{rows}"] = LaunchConfig(block_m=8, block_n=64, block_k=256, num_stages=3)
    x, logits = random(num_rows, HIDDEN, dtype=DTYPE), random(1, num_rows, 3)
    out, wanted = (
        ops.grouped_linear(x, linear, ops.route(logits, Routing(2, True, 1.0))[0])
        for ops in both_ops(layout, [num_rows], gpu, ranks=())
    )
    assert_close(out.float().sum(0), wanted[0], TOLERANCE)
