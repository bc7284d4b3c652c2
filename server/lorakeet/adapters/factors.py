"""Finds lora_A and lora_B of one module, or of a layer's fused experts, among an adapter's tensors."""

from dataclasses import dataclass

from lorakeet.adapters.config import LoraConfig
from lorakeet.adapters.tensors import LazyTensor, Tensors, pop_tensor
from lorakeet.common.errors import AdapterError
from lorakeet.models.spec import ExpertsSpec


@dataclass(frozen=True, slots=True)
class LoraWeights:
    """One module's LoRA: its weight becomes W + scaling * lora_b @ lora_a."""

    lora_a: LazyTensor
    lora_b: LazyTensor
    scaling: float
    magnitude: LazyTensor | None = None
    """DoRA's magnitude vector: each row of the adapted weight is rescaled to this norm."""
    bias: LazyTensor | None = None

    @property
    def rank(self) -> int:
        return self.lora_a.shape[0]


def pop_lora_weights(
    tensors: Tensors, module: str, shape: tuple[int, int], config: LoraConfig, key: str = "lora_{}.weight"
) -> LoraWeights | None:
    if not (pair := _pop_a_and_b(tensors, module, shape, key)):
        return None
    a, b = pair
    saved_name = a.name.removesuffix("." + key.format("A"))
    rank, scaling = config.rank_and_scaling(saved_name)
    if module.endswith(".mlp.gate") and (rank, scaling) == config.rank_and_scaling(""):
        # PEFT adapts a router through `target_parameters`, so patterns may name its parameter.
        rank, scaling = config.rank_and_scaling(f"{saved_name}.weight")
    _check_rank(module, pair, rank)
    magnitude = bias = None
    if config.use_dora:
        name = f"{module}.lora_magnitude_vector"
        if not (magnitude := pop_tensor(tensors, shape[:1], name, f"{name}.weight")):
            raise AdapterError(f"use_dora is set, but {module} has no lora_magnitude_vector")
    if config.lora_bias and not (bias := pop_tensor(tensors, shape[:1], f"{module}.lora_B.bias")):
        raise AdapterError(f"lora_bias is set, but {module} has no lora_B.bias")
    return LoraWeights(a, b, scaling, magnitude, bias)


def pop_fused_experts(
    tensors: Tensors, module: str, hidden: int, experts: ExpertsSpec, config: LoraConfig
) -> dict[str, LoraWeights]:
    """Splits per expert. With both parameters adapted, PEFT nests gate_up_proj under `base_layer`."""
    count, width = experts.num_experts, experts.width
    outer = tensors.get(f"{module}.lora_B.weight")
    only_gate_up = (
        outer and outer.shape[:1] == (2 * width,) and f"{module}.base_layer.lora_A.weight" not in tensors
    )
    # Where the two parameters have as many outputs, their inputs tell them apart.
    if only_gate_up and (a := tensors.get(f"{module}.lora_A.weight")):
        only_gate_up = a.shape[1:] == (hidden,)
    found = {}
    for wrapper, roles, shape in [
        (module if only_gate_up else f"{module}.base_layer", ["gate", "up"], (2 * width, hidden)),
        (module, ["down"], (hidden, width)),
    ]:
        if not (pair := _pop_a_and_b(tensors, wrapper, shape, "lora_{}.weight")):
            continue
        rank, scaling = config.rank_and_scaling(f"{module}.{'_'.join(roles)}_proj")
        _check_rank(wrapper, pair, rank, count)
        outputs = shape[0] // len(roles)
        for index in range(count):
            a = pair[0].slice(range(index * rank, (index + 1) * rank), range(shape[1]))
            for position, role in enumerate(roles):
                b = _strided_columns(
                    pair[1].slice(range(position * outputs, (position + 1) * outputs), range(rank * count)),
                    index,
                    count,
                )
                found[f"{module}.{index}.{role}_proj"] = LoraWeights(a, b, scaling)
    return found


def _strided_columns(b: LazyTensor, first: int, step: int) -> LazyTensor:
    return b.map((b.shape[0], b.shape[1] // step), lambda values: values[:, first::step])


def _pop_a_and_b(
    tensors: Tensors, module: str, shape: tuple[int, int], key: str
) -> tuple[LazyTensor, LazyTensor] | None:
    a, b = tensors.pop(f"{module}.{key.format('A')}", None), tensors.pop(f"{module}.{key.format('B')}", None)
    if a is None and b is None:
        return None
    if a is None or b is None:
        raise AdapterError(f"{module} has {'lora_B but no lora_A' if a is None else 'lora_A but no lora_B'}")
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise AdapterError(
            f"{module} has a lora_A of {list(a.shape)} and a lora_B of {list(b.shape)}, but both must be "
            "matrices. Was it saved from a sharded run without gathering the weights?"
        )
    for side, found, wanted in ("inputs", a.shape[1], shape[1]), ("outputs", b.shape[0], shape[0]):
        if found != wanted:
            raise AdapterError(
                f"{module} has {found} {side}, but the base model has {wanted}. "
                "Was it trained on another model?"
            )
    return a, b


def _check_rank(module: str, pair: tuple[LazyTensor, LazyTensor], rank: int, experts: int = 1) -> None:
    a, b = pair
    if not a.shape[0] == b.shape[1] == rank * experts:
        raise AdapterError(
            f"{module} has rank {a.shape[0]} in lora_A and {b.shape[1]} in lora_B, but adapter_config.json "
            f"gives it r={rank}" + (f" for each of {experts} experts" if experts > 1 else "")
        )
