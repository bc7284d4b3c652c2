"""The table of rotary angles."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lorakeet.common.errors import ModelError
from lorakeet.models.spec import ModelSpec


def rotary_table(spec: ModelSpec, positions: int, device: torch.device) -> Tensor:
    """[positions, head size] in float32: cosines, then sines."""
    parameters = dict(spec.config.rope_parameters or {})
    kind, gain = parameters["rope_type"], 1.0
    if kind == "default":
        frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, spec.head_size, 2) / spec.head_size)
    elif kind in ROPE_INIT_FUNCTIONS:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](spec.config)
    else:
        raise ModelError(f"the model's rope_type, {kind!r}, is not supported")
    angles = torch.outer(torch.arange(positions, device=device).float(), frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * gain
