"""Quantized checkpoints of tiny models, each beside a plain one that holds its dequantized weights.

A quantizer takes one module's weight. It returns the module's tensors by suffix, and the weight that they
stand for. Those of compressed-tensors are the library's own. The others round to nearest, and pack by hand.
"""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from compressed_tensors.compressors import FloatQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lorakeet.kernels.quantized import FP8, NF4_VALUES
from lorakeet.models.families import canonical_name
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec

SHAPE = {"hidden_size": 192, "intermediate_size": 320}
"""Each is whole groups of 64, and ends inside a block of 128. Half of 320 ends inside a group."""
ROUTERS = r"\.(gate|router|router\.proj|shared_expert_gate)$"


class Format(NamedTuple):
    config: dict
    quantize: Callable


def blocks_of(weight, rows, columns):
    """[row blocks, column blocks, weights of a block], padded with zeros."""
    padded = functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).transpose(1, 2).flatten(2)


def spread(scales, rows, columns, shape):
    return scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def fp8(block=None, scale_name="weight_scale_inv", static=False):
    def quantize(weight):
        rows, columns = block or weight.shape
        scales = blocks_of(weight, rows, columns).abs().amax(2) / 448
        each = spread(scales, rows, columns, weight.shape)
        values = (weight / each).clamp(-448, 448).to(FP8)
        tensors = {"weight": values, scale_name: scales if block else scales[0, 0]}
        return tensors | ({"input_scale": torch.tensor(0.1)} if static else {}), values.float() * each

    scheme = "static" if static else "dynamic"
    return Format({"quant_method": "fp8", "weight_block_size": block, "activation_scheme": scheme}, quantize)


def compressed(activations=None, **weights):
    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, input_activations=activations)
    is_fp8 = args.type == "float"
    compressor = FloatQuantizationCompressor if is_fp8 else PackedQuantizationCompressor

    def quantize(weight):
        block = args.block_structure or (1, args.group_size or weight.shape[1])
        blocks = weight.view(1, -1) if args.strategy == "tensor" else blocks_of(weight, *block)
        scale, zero_point = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
        tensors = compressor.compress(state, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    layout = "float-quantized" if is_fp8 else "pack-quantized"
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, ignore=["lm_head"])
    return Format(config.model_dump(mode="json"), quantize)


def pack_int32(codes, order=range(8)):
    """Along the last dimension. Nibble i of a word holds its `order[i]`th code."""
    eights = functional.pad(codes, (0, -codes.shape[-1] % 8)).long().unflatten(-1, (-1, 8))
    return (eights[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def round_to_int4(weight, group_index, symmetric):
    """Codes [N, K], zeros and scales [groups, N], and the weight that they stand for."""
    groups = [weight[:, group_index == group] for group in range(group_index.max() + 1)]
    low = torch.stack([group.amin(1) for group in groups]).clamp(max=0)
    high = torch.stack([group.amax(1) for group in groups]).clamp(min=0)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / 15).half()
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    scale, zero = scales[group_index].T.float(), zeros[group_index].T
    codes = (weight / scale + zero).round().clamp(0, 15)
    return codes, zeros, scales, (codes - zero) * scale


def awq(group_size=64):
    def quantize(weight):
        codes, zeros, scales, rounded = round_to_int4(
            weight, torch.arange(weight.shape[1]) // group_size, False
        )
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {
            "qweight": pack_int32(codes.T, order),
            "qzeros": pack_int32(zeros, order),
            "scales": scales,
        }, rounded

    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "zero_point": True,
        "version": "gemm",
    }
    return Format(config, quantize)


def gptq(group_size=64, sym=True, desc_act=False, version="gptq", shared_order=True):
    def quantize(weight):
        count = weight.shape[1]
        generator = torch.Generator().manual_seed(count) if shared_order else None
        order = torch.randperm(count, generator=generator) if desc_act else torch.arange(count)
        group_index = order // (group_size if group_size > 0 else count)
        if not sym:  # Zero points of 0 and 15, which version 1 stores with a borrow and as 14.
            weight = torch.cat([weight[:1].abs(), -weight[1:2].abs(), weight[2:]])
        codes, zeros, scales, rounded = round_to_int4(weight, group_index, sym)
        qzeros = pack_int32(zeros) - (0x11111111 if version == "gptq" else 0)
        tensors = {"qweight": pack_int32(codes).T, "qzeros": qzeros, "scales": scales}
        return tensors | {"g_idx": group_index.int()}, rounded

    config = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "checkpoint_format": version}
    return Format(config | {"sym": sym, "desc_act": desc_act}, quantize)


def compressed_in_group_order():
    """As compressed-tensors wrote it before it dropped `actorder: group`."""
    config = compressed(num_bits=4, group_size=64).config
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    def quantize(weight):
        tensors, rounded = gptq(desc_act=True).quantize(weight)
        names = {"weight_packed": tensors["qweight"].T, "weight_scale": tensors["scales"].T}
        return names | {"weight_g_idx": tensors["g_idx"]}, rounded

    return Format(config, quantize)


def nf4(nested=True):
    def quantize(weight):
        table, blocks = torch.tensor(NF4_VALUES), blocks_of(weight.view(1, -1), 1, 64)[0]
        absmax = blocks.abs().amax(1)
        codes = torch.bucketize(blocks / absmax[:, None], (table[1:] + table[:-1]) / 2)
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": list(weight.shape)}
        pairs = codes.flatten()[: weight.numel()].view(-1, 2)
        tensors = {"weight": (pairs[:, :1] << 4 | pairs[:, 1:]).byte(), "weight.quant_map": table}
        tensors["weight.absmax"] = absmax
        if nested:
            offset, levels = absmax.mean(), torch.linspace(-1, 1, 256) ** 3
            outer = blocks_of((absmax - offset)[None], 1, 256)[0].abs().amax(1) + 1e-9
            each = outer.repeat_interleave(256)[: len(absmax)]
            inner = torch.bucketize((absmax - offset) / each, (levels[1:] + levels[:-1]) / 2)
            absmax = levels[inner] * each + offset
            tensors |= {"weight.absmax": inner.byte(), "weight.nested_absmax": outer}
            tensors["weight.nested_quant_map"] = levels
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset.item()}
        tensors["weight.quant_state.bitsandbytes__nf4"] = torch.tensor(
            list(json.dumps(state).encode())
        ).byte()
        return tensors, (table[codes] * absmax[:, None]).flatten()[: weight.numel()].view_as(weight)

    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return Format(config | {"bnb_4bit_use_double_quant": nested}, quantize)


MXFP4 = Format({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, None)
_DYNAMIC_FP8 = QuantizationArgs(type="float", strategy="token", dynamic=True)
FORMATS = {
    "fp8 tensor": fp8(scale_name="weight_scale", static=True),
    "fp8 block": fp8([128, 128]),
    "compressed fp8 tensor": compressed(type="float", strategy="tensor"),
    "compressed fp8 channel": compressed(_DYNAMIC_FP8, type="float", strategy="channel"),
    "compressed fp8 block": compressed(type="float", strategy="block", block_structure=[128, 128]),
    "compressed int4": compressed(num_bits=4, group_size=32),
    "compressed int4 with zeros": compressed(num_bits=4, group_size=64, symmetric=False),
    "compressed int4 channel": compressed(num_bits=4, strategy="channel"),
    "compressed int4 in group order": compressed_in_group_order(),
    "awq": awq(),
    "gptq": gptq(128),
    "gptq channel": gptq(-1, desc_act=True),
    "gptq in activation order": gptq(sym=False, desc_act=True),
    "gptq v2": gptq(sym=False, version="gptq_v2"),
    "nf4": nf4(nested=False),
    "nf4 nested": nf4(),
}


def _random_mxfp4(name, fused):
    """Random codes, and what transformers makes of them. `fused` is [experts, inputs, outputs]."""
    experts, inputs, outputs = fused.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    rounded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, rounded


def _quantize_experts(name, fused, quantize):
    """Published checkpoints have a module for each expert, where transformers has one tensor for all."""
    prefix, roles = name.rpartition(".")[0], ["gate", "up"] if "gate_up" in name else ["down"]
    tensors, rounded = {}, []
    for index, expert in enumerate(fused):
        for role, weight in zip(roles, expert.chunk(len(roles)), strict=True):
            own, weight = quantize(weight)
            tensors |= {f"{prefix}.{index}.{role}_proj.{suffix}": tensor for suffix, tensor in own.items()}
            rounded.append(weight)
    return tensors, torch.cat(rounded).view_as(fused)


def save(folder, model, tensors, **config):
    shutil.copytree(
        model, folder, ignore=lambda _, names: [n for n in names if not n.endswith((".json", ".jinja"))]
    )
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | config))
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_quantized(folder, model, form, skip=ROUTERS, others=None):
    """The quantized checkpoint and the dequantized one. `others` has other quantizers, by pattern."""
    torch.manual_seed(0)
    modules, quantized, plain = Layout(read_spec(Path(model))).shapes, {}, {}
    for name, weight in load_file(Path(model, "model.safetensors")).items():
        module, tensors = name.removesuffix(".weight"), {name: weight}
        own = (one for pattern, one in (others or {}).items() if re.search(pattern, module))
        quantize = next(own, form.quantize)
        if re.search(skip, module):
            pass
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors, weight = (
                _quantize_experts(name, weight, quantize) if quantize else _random_mxfp4(name, weight)
            )
        elif quantize and canonical_name(name).removesuffix(".weight") in modules:
            own, weight = quantize(weight)
            tensors = {f"{module}.{suffix}": tensor for suffix, tensor in own.items()}
        quantized, plain[name] = quantized | tensors, weight
    return (
        save(Path(folder, "quantized"), model, quantized, quantization_config=form.config),
        save(Path(folder, "dequantized"), model, plain),
    )
