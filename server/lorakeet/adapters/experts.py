"""Splits the LoRA of fused experts (`target_parameters`) into one `LoraWeights` per expert and projection.

PEFT saves one lora_A, [experts * rank, inputs], and one lora_B, [outputs, experts * rank], for each of a
layer's two fused parameters. Trainers differ in two ways, which the tensors' names do not show:

- The order of lora_B's columns. PEFT's is `rank_major`: expert e has columns e, e + experts, and so on.
  Unsloth has also written `grouped_by_expert`, where each expert's columns are adjacent.
- Before 0.19.1, PEFT swapped inputs and outputs, so that lora_B @ lora_A is the transposed update. That
  never applied to gpt-oss, whose parameters are stored with their inputs first.
"""

from typing import Any, NamedTuple

from lorakeet.adapters.config import LoraConfig
from lorakeet.adapters.factors import LoraWeights, pop_a_and_b
from lorakeet.adapters.targets import Targets
from lorakeet.adapters.tensors import LazyTensor, LoadCache, Tensors
from lorakeet.common.errors import AdapterError
from lorakeet.models.spec import ModelSpec

RANK_MAJOR, GROUPED_BY_EXPERT = "rank_major", "grouped_by_expert"
LAYOUT_FIELD, UNSLOTH_LAYOUT_FIELD = "lora_B_layout", "unsloth_fused_expert_lora"

_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_UNFUSED_NAMES = {"gate_up_proj": ("gate_proj", "w1"), "down_proj": ("down_proj", "w2")}
"""PEFT converts these in `target_modules` to the fused parameter."""


class FusedExperts(NamedTuple):
    modules: dict[str, LoraWeights]
    warnings: list[str]


class _FusedLora(NamedTuple):
    module: str
    """The layer's `experts`."""
    parameter: str
    lora_a: LazyTensor
    lora_b: LazyTensor
    transposed: bool | None
    """None if the parameter is square, so that its shapes do not tell."""


def pop_fused_experts(tensors: Tensors, spec: ModelSpec, targets: Targets) -> FusedExperts:
    experts, hidden_size, interleaved = spec.experts, spec.hidden_size, spec.family.interleaved_experts
    assert experts
    shapes = {"gate_up_proj": (2 * experts.width, hidden_size), "down_proj": (hidden_size, experts.width)}
    found = []
    for index in (index for index, layer in enumerate(spec.layers) if layer.experts):
        module = f"model.layers.{index}.{spec.modules['experts']}"
        # PEFT wraps the module once for each parameter, so the first of two lies under `base_layer`.
        for wrapper in f"{module}.base_layer", module:
            if pair := pop_a_and_b(tensors, wrapper):
                found.append(_identify(module, *pair, shapes))
    config = targets.config
    if found and (config.use_dora or config.lora_bias):
        raise AdapterError("use_dora and lora_bias cannot be served on routed experts")
    known = (fused.transposed for fused in found if fused.transposed is not None)
    square_is_transposed = next(known, config.saved_before(0, 19, 1) and not interleaved)
    loads = LoadCache()
    modules: dict[str, LoraWeights] = {}
    for fused in found:
        split = _split(
            fused._replace(
                transposed=square_is_transposed if fused.transposed is None else fused.transposed,
                lora_b=loads.cached(fused.lora_b),
            ),
            num_experts=experts.num_experts,
            scaling=_scaling(fused, experts.num_experts, targets),
            layout=_declared_layout(config, fused.parameter) or RANK_MAJOR,
            interleaved=interleaved,
        )
        if not modules.keys().isdisjoint(split):
            raise AdapterError(f"{fused.module}.{fused.parameter} is adapted twice")
        modules |= split
    warnings = []
    if _is_from_unsloth(config) and not all(_declared_layout(config, fused.parameter) for fused in found):
        warnings.append(
            "The adapter comes from Unsloth and does not say how its experts' lora_B is laid out, so it is "
            "read as PEFT reads it. If it was trained with unsloth_zoo before 2026.9.6, its answers are "
            f'wrong until you add "{LAYOUT_FIELD}": "{GROUPED_BY_EXPERT}" to adapter_config.json.'
        )
    return FusedExperts(modules, warnings)


def _identify(
    module: str, lora_a: LazyTensor, lora_b: LazyTensor, shapes: dict[str, tuple[int, int]]
) -> _FusedLora:
    """The keys do not name the parameter, but the two differ in shape, transposed or not."""
    found = lora_b.shape[0], lora_a.shape[1]
    for parameter, shape in shapes.items():
        if found in (shape, shape[::-1]):
            return _FusedLora(
                module, parameter, lora_a, lora_b, None if shape[0] == shape[1] else found != shape
            )
    needed = " and ".join(f"{list(shape)} in {parameter}" for parameter, shape in shapes.items())
    raise AdapterError(f"{lora_a.name} adapts experts of {list(found)}, but the base model's are {needed}")


def _scaling(fused: _FusedLora, num_experts: int, targets: Targets) -> float:
    module = fused.lora_a.name.removesuffix(".lora_A.weight").removesuffix(".base_layer")
    name = f"{module}.{fused.parameter}"
    unfused = (f"{module}.{index}{last}" for last in _UNFUSED_NAMES[fused.parameter] for index in ("", "0."))
    if not (targets.targets_parameter(name) or any(map(targets.targets_module, unfused))):
        raise AdapterError(
            f"the file has LoRA weights for {name}, which PEFT would ignore, since target_parameters "
            "does not name it. Make adapter_config.json and the file agree"
        )
    rank, remainder = divmod(fused.lora_a.shape[0], num_experts)
    if remainder:
        raise AdapterError(
            f"{fused.lora_a.name} has {fused.lora_a.shape[0]} rows, which the base model's {num_experts} "
            "experts cannot share equally"
        )
    return targets.scaling(name, rank)


def _split(
    fused: _FusedLora, *, num_experts: int, scaling: float, layout: str, interleaved: bool
) -> dict[str, LoraWeights]:
    rank, projections = fused.lora_a.shape[0] // num_experts, _PROJECTIONS[fused.parameter]
    modules = {}
    for expert in range(num_experts):
        adjacent = range(expert * rank, (expert + 1) * rank)
        columns = range(expert, rank * num_experts, num_experts) if layout == RANK_MAJOR else adjacent
        lora_a, lora_b = fused.lora_a.rows(adjacent), _columns(fused.lora_b, columns)
        if fused.transposed:
            lora_a, lora_b = lora_b.transposed(), lora_a.transposed()
        outputs = lora_b.shape[0] // len(projections)
        for index, projection in enumerate(projections):
            if interleaved:
                own = _columns(
                    lora_b.transposed(), range(index, lora_b.shape[0], len(projections))
                ).transposed()
            else:
                own = lora_b.rows(range(index * outputs, (index + 1) * outputs))
            modules[f"{fused.module}.{expert}.{projection}"] = LoraWeights(lora_a, own, scaling)
    return modules


def _columns(matrix: LazyTensor, columns: range) -> LazyTensor:
    chosen = slice(columns.start, columns.stop, columns.step)
    return matrix.map((matrix.shape[0], len(columns)), lambda values: values[:, chosen])


def _declared_layout(config: LoraConfig, parameter: str) -> str | None:
    """Unsloth writes it for each parameter and for the whole adapter, and copies both to `auto_mapping`."""
    for fields in config.other_fields, config.auto_mapping:
        layout = _nested(fields, UNSLOTH_LAYOUT_FIELD, "parameters", parameter, LAYOUT_FIELD)
        if (layout := layout or fields.get(LAYOUT_FIELD)) in (RANK_MAJOR, GROUPED_BY_EXPERT):
            return str(layout)
        if layout:
            raise AdapterError(
                f"{LAYOUT_FIELD} is {layout!r:.100} for {parameter}, but only {RANK_MAJOR!r} and "
                f"{GROUPED_BY_EXPERT!r} can be served"
            )
    return None


def _nested(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _is_from_unsloth(config: LoraConfig) -> bool:
    names = *config.other_fields, *config.auto_mapping, config.base_model_name_or_path
    return any(name.lower().startswith("unsloth") for name in names)
