"""Finds lora_A and lora_B of one module among an adapter's tensors."""

from dataclasses import dataclass

from lorakeet.adapters.targets import Targets
from lorakeet.adapters.tensors import LazyTensor, Tensors, pop_tensor
from lorakeet.common.errors import AdapterError

LINEAR_KEYS = ".lora_A.weight", ".lora_B.weight"
EMBEDDING_KEYS = ".lora_embedding_A", ".lora_embedding_B"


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
    tensors: Tensors,
    module: str,
    shape: tuple[int, int],
    targets: Targets,
    keys: tuple[str, str] = LINEAR_KEYS,
) -> LoraWeights | None:
    """`shape` is that of the module's weight: outputs, inputs."""
    if not (pair := pop_a_and_b(tensors, module, keys)):
        return None
    (lora_a, lora_b), config = pair, targets.config
    if (lora_b.shape[0], lora_a.shape[1]) != shape:
        raise _shape_error(module, found=(lora_b.shape[0], lora_a.shape[1]), needed=shape, targets=targets)
    saved_name = lora_a.name.removesuffix(keys[0])
    if reason := targets.why_ignored(saved_name):
        if not (config.use_dora or config.lora_bias) and (lora_b.is_zero() or lora_a.is_zero()):
            return None  # Applied or ignored, it changes nothing.
        raise AdapterError(
            f"the file has LoRA weights for {saved_name}, which PEFT would ignore, since {reason}. "
            "Make adapter_config.json and the file agree"
        )
    scaling = targets.module_scaling(saved_name, rank=lora_a.shape[0])
    magnitude = bias = None
    if config.use_dora:
        name = f"{module}.lora_magnitude_vector"
        if not (magnitude := pop_tensor(tensors, shape[:1], name, f"{name}.weight")):
            raise AdapterError(f"use_dora is set, but {module} has no lora_magnitude_vector")
    if config.lora_bias and not (bias := pop_tensor(tensors, shape[:1], f"{module}.lora_B.bias")):
        raise AdapterError(f"lora_bias is set, but {module} has no lora_B.bias")
    return LoraWeights(lora_a, lora_b, scaling, magnitude, bias)


def pop_a_and_b(
    tensors: Tensors, module: str, keys: tuple[str, str] = LINEAR_KEYS
) -> tuple[LazyTensor, LazyTensor] | None:
    """Two matrices of the same rank, or None if the module has neither."""
    lora_a, lora_b = tensors.pop(module + keys[0], None), tensors.pop(module + keys[1], None)
    if lora_a is None and lora_b is None:
        return None
    if lora_a is None or lora_b is None:
        raise AdapterError(
            f"{module} has {'lora_B but no lora_A' if lora_a is None else 'lora_A but no lora_B'}"
        )
    a_shape, b_shape = lora_a.shape, lora_b.shape
    if len(a_shape) == len(b_shape) == 2 and a_shape[0] == b_shape[1] > 0:
        return lora_a, lora_b
    problem = f"{module} has a lora_A of {list(a_shape)} and a lora_B of {list(b_shape)}"
    if min(len(a_shape), len(b_shape)) < 2 or 0 in a_shape + b_shape:
        raise AdapterError(
            f"{problem}: empty or flattened, as in a sharded run (ZeRO-3, FSDP). "
            "Gather the weights before saving them"
        )
    raise AdapterError(f"{problem}, but they must be [rank, inputs] and [outputs, rank]")


def _shape_error(
    module: str, *, found: tuple[int, int], needed: tuple[int, int], targets: Targets
) -> AdapterError:
    axis, side = (1, "inputs") if found[1] != needed[1] else (0, "outputs")
    problem = f"{module} has {found[axis]} {side}, but the base model has {needed[axis]}"
    if targets.config.use_qalora and found[0] == needed[0]:
        return AdapterError(f"{problem}. use_qalora pools the inputs, which cannot be served")
    return AdapterError(problem + targets.config.base_model_hint())
