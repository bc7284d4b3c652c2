"""Reads the `quantization_config` of a `config.json`, and refuses by name what cannot be served."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Struct

from lorakeet.common.errors import ModelError
from lorakeet.models.families import canonical_name
from lorakeet.models.quantization.schemes import ALL_MODULES, ModuleSet, Quantization, Scheme

FP8_ON_LOAD = Quantization("on load", ((ALL_MODULES, Scheme("fp8", quantize_activations=True)),))

_Fields = dict[str, Any]
_Positive = Annotated[int, msgspec.Meta(gt=0)]
_GroupSize = Annotated[int, msgspec.Meta(ge=-1)]


def read_quantization(config: _Fields, requested: str | None) -> Quantization | None:
    """`requested` is the value of --quantization."""
    places = [place for place in (config, config.get("text_config")) if isinstance(place, dict)]
    found = (place.get(key) for place in places for key in ("quantization_config", "compression_config"))
    fields = next(filter(None, found), None)
    if config.get("quantization"):
        _refuse("MLX's format")
    if fields is None:
        return FP8_ON_LOAD if requested else None
    try:
        fields = msgspec.convert(fields, _Fields)
        method = str(fields.get("quant_method", "bitsandbytes" if "load_in_4bit" in fields else None)).lower()
        if method not in _READERS:
            _refuse(f"the method {method!r}")
        quantization = _READERS[method](fields)
    except (msgspec.ValidationError, re.error) as error:
        raise ModelError(
            f"the model is quantized, but its quantization_config is not valid: {error}"
        ) from error
    if requested and any(scheme.kind != requested for scheme in quantization.schemes):
        raise ModelError(
            f"--quantization is {requested}, but the model is already {quantization}. Leave it out"
        )
    return quantization


def _refuse(what: str) -> NoReturn:
    raise ModelError(
        f"the model is quantized with {what}, which is not supported. These are: FP8 (fp8, "
        "compressed-tensors), INT4 (compressed-tensors, awq, gptq), gpt-oss's mxfp4, and bitsandbytes' NF4"
    )


def _transformers_modules(*lists: list[str] | None) -> ModuleSet:
    """transformers takes each entry for a part of a name, or for a regular expression."""
    entries = [entry for entries in lists for entry in entries or ()]
    names = {entry for entry in entries if re.fullmatch(r"[\w.]+", entry)}
    patterns = (re.sub(r"^\*", ".*", entry) for entry in entries if entry not in names)
    return ModuleSet(
        frozenset(canonical_name(f"{name}.").strip(".") for name in names),
        tuple(re.compile(rf"(?:{pattern})(?:\.|$)") for pattern in patterns),
    )


class _Fp8(Struct):
    weight_block_size: tuple[_Positive, _Positive] | None = None
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def _fp8(fields: _Fields) -> Quantization:
    config = msgspec.convert(fields, _Fp8)
    if config.fmt != "e4m3":
        _refuse(f"FP8 in the format {config.fmt}")
    if config.expert_dtype != "fp8":
        _refuse(f"FP8 and experts in {config.expert_dtype}")
    rows, columns = config.weight_block_size or (0, 0)
    scheme = Scheme("fp8", columns, rows, quantize_activations=True)
    ignored = _transformers_modules(config.modules_to_not_convert, config.ignored_layers)
    return Quantization("fp8", ((ALL_MODULES, scheme),), ignored)


class _Arguments(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[_Positive, _Positive] | None = None
    actorder: str | bool | None = None

    def __str__(self) -> str:
        return f"{self.type.lower()}{self.num_bits}"


class _ConfigGroup(Struct):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    format: str | None = None


class _CompressedTensors(Struct):
    config_groups: dict[str, _ConfigGroup] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    sparsity_config: _Fields | None = None
    transform_config: _Fields | None = None


def _compressed_tensors(fields: _Fields) -> Quantization:
    config = msgspec.convert(fields, _CompressedTensors)
    if (sparsity := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors' sparse format {sparsity}")
    if config.transform_config:
        _refuse("compressed-tensors' transforms (transform_config)")
    groups = [
        (
            group.targets,
            _compressed_scheme(group.weights, group.input_activations, group.format or config.format),
        )
        for group in (config.config_groups or {}).values()
        if group.weights
    ]
    if not groups:
        _refuse("compressed-tensors, but no weights among its config_groups")
    if any("Embedding" in targets for targets, _ in groups):
        _refuse("compressed-tensors, in its embedding too")
    # A module's own name goes before a pattern, and that before its class.
    named = [(_compressed_modules(targets), scheme) for targets, scheme in groups]
    rules = [(ModuleSet(names=modules.names), scheme) for modules, scheme in named if modules.names]
    patterns = [(pattern, scheme) for modules, scheme in named for pattern in modules.patterns]
    rules += [
        (ModuleSet(patterns=(pattern,)), scheme)
        for pattern, scheme in sorted(patterns, key=lambda rule: rule[0].pattern)
    ]
    rules += [(ALL_MODULES, scheme) for targets, scheme in groups if "Linear" in targets]
    return Quantization("compressed-tensors", tuple(rules), _compressed_modules(config.ignore or ()))


def _compressed_modules(entries: Iterable[str]) -> ModuleSet:
    names = {entry for entry in entries if not entry.startswith("re:") and entry != "Linear"}
    patterns = (re.compile(entry[3:]) for entry in entries if entry.startswith("re:"))
    return ModuleSet(frozenset(canonical_name(f"{name}.").strip(".") for name in names), tuple(patterns))


def _compressed_scheme(weights: _Arguments, activations: _Arguments | None, layout: str | None) -> Scheme:
    group_size = max(weights.group_size or 0, 0)
    strategy = weights.strategy or ("group" if group_size else "channel" if weights.group_size else "tensor")
    blocks = {"tensor": (0, 0), "channel": (1, 0), "group": (1, group_size), "block": weights.block_structure}
    if block := blocks.get(strategy):
        rows, columns = block
        is_fp8 = str(weights) == str(activations or weights) == "float8" and weights.symmetric
        if is_fp8 and layout in (None, "float-quantized", "naive-quantized", "mixed-precision"):
            return Scheme("fp8", columns, rows, quantize_activations=activations is not None)
        is_int4 = str(weights) == "int4" and rows == 1 and activations is None
        if is_int4 and layout in (None, "pack-quantized", "mixed-precision"):
            act_order = weights.actorder in (True, "group", "dynamic")
            return Scheme("int4", columns, has_zeros=not weights.symmetric, act_order=act_order)
    _refuse(
        f"compressed-tensors' {layout} format ({'' if weights.symmetric else 'asymmetric '}{weights} weights "
        f"by {strategy}, {activations or '16-bit'} activations)"
    )


class _Awq(Struct):
    bits: int
    group_size: _GroupSize
    zero_point: bool = True
    version: str | None = None
    format: str | None = None
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


def _awq(fields: _Fields) -> Quantization:
    config = msgspec.convert(fields, _Awq)
    version = "llm-awq" if config.backend == "llm-awq" else config.version or config.format or "gemm"
    if config.bits != 4:
        _refuse(f"{config.bits}-bit awq")
    if version.lower() != "gemm":
        _refuse(f"awq in its {version} version")
    if not config.zero_point:
        _refuse("awq without zero points")
    scheme = Scheme("int4", max(config.group_size, 0), has_zeros=True)
    return Quantization("awq", ((ALL_MODULES, scheme),), _transformers_modules(config.modules_to_not_convert))


class _Gptq(Struct):
    bits: int
    group_size: _GroupSize
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    rotation: str | None = None
    dynamic: dict[str, _Fields | bool] | None = None
    """By pattern, fields that replace these. A pattern that starts with `-:` names unquantized modules."""

    @property
    def layout(self) -> str:
        return "marlin" if self.is_marlin_format else self.checkpoint_format or self.format or "gptq"

    def scheme(self) -> Scheme:
        if self.bits != 4:
            _refuse(f"{self.bits}-bit gptq")
        act_order = self.desc_act and not self.static_groups
        return Scheme("int4", max(self.group_size, 0), has_zeros=not self.sym, act_order=act_order)


def _gptq(fields: _Fields) -> Quantization:
    config = msgspec.convert(fields, _Gptq)
    if config.layout not in ("gptq", "gptq_v2"):
        _refuse(f"gptq in the {config.layout} format")
    if config.pack_dtype != "int32":
        _refuse(f"gptq packed in {config.pack_dtype}")
    if config.rotation:
        _refuse(f"gptq with a {config.rotation} rotation")
    if config.lm_head:
        _refuse("gptq, in its lm_head too")
    rules, ignored = [], []
    for pattern, changes in (config.dynamic or {}).items():
        if pattern.startswith("-:") or not isinstance(changes, dict):
            ignored.append(re.compile(pattern.removeprefix("-:")))
        else:
            modules = ModuleSet(patterns=(re.compile(pattern.removeprefix("+:")),))
            rules.append((modules, msgspec.convert(fields | changes, _Gptq).scheme()))
    return Quantization(
        "gptq" if config.layout == "gptq" else "gptq_v2",
        (*rules, (ALL_MODULES, config.scheme())),
        ModuleSet(patterns=tuple(ignored)),
    )


def _mxfp4(fields: _Fields) -> Quantization:
    return Quantization("mxfp4", ((ModuleSet(names=frozenset(["experts"])), Scheme("mxfp4", 32)),))


class _BitsAndBytes(Struct):
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    llm_int8_skip_modules: list[str] | None = None


def _bitsandbytes(fields: _Fields) -> Quantization:
    config = msgspec.convert(fields, _BitsAndBytes)
    if not config.load_in_4bit:
        _refuse("bitsandbytes' int8")
    if config.bnb_4bit_quant_type != "nf4":
        _refuse(f"bitsandbytes' {config.bnb_4bit_quant_type}")
    ignored = _transformers_modules(config.llm_int8_skip_modules)
    return Quantization("bitsandbytes", ((ALL_MODULES, Scheme("nf4", 64)),), ignored)


_READERS: dict[str, Callable[[_Fields], Quantization]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
}
"""By `quant_method`."""
