"""How each module of a model is quantized, and how much memory it then takes."""

import math
import re
from collections.abc import Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch

from lorakeet.kernels.quantized import RUN
from lorakeet.models.families import other_spellings

if TYPE_CHECKING:
    from lorakeet.models.shards import Shard


@dataclass(frozen=True)
class Scheme:
    kind: Literal["fp8", "int4", "mxfp4", "nf4"]
    """The layout in memory."""
    group_size: int = 0
    """The inputs that share a scale. 0 is all of them."""
    rows_per_scale: int = 1
    """The outputs that share a scale. 0 is all of them."""
    has_zeros: bool = False
    act_order: bool = False
    """A group's inputs are not consecutive."""
    quantize_activations: bool = False

    def __str__(self) -> str:
        name = self.kind.upper()
        if self.rows_per_scale > 1:
            return f"{name} in blocks of {self.rows_per_scale} x {self.group_size}"
        if self.group_size:
            return f"{name} in groups of {self.group_size}" + " with activation order" * self.act_order
        return f"{name} by {'channel' if self.rows_per_scale else 'tensor'}"

    def shard_rows_per_scale(self, part: "Shard") -> int:
        """Blocks are divided where a shard starts or ends inside one."""
        return math.gcd(self.rows_per_scale or 1, part.rows.start, part.rows.stop)

    def nbytes(self, part: "Shard", dtype: torch.dtype) -> int:
        """Of one shard in memory. With activation order, a row-parallel shard's size is an upper estimate."""
        num_rows, num_columns = len(part.rows), len(part.columns)
        group_size, order_bytes = shard_group_size(self.group_size, part), 0
        if self.act_order and 0 < self.group_size < part.shape[1]:
            group_size, num_groups = (
                ordered_group_size(self.group_size, part),
                -(-part.shape[1] // self.group_size),
            )
            num_columns += (group_size - 1) * num_groups * part.splits_inputs
            order_bytes = 4 * num_columns
        num_groups = -(-num_columns // group_size)
        if self.kind == "fp8":
            return num_rows * num_columns + 4 * num_groups * num_rows // self.shard_rows_per_scale(part)
        scale_bytes = 1 if self.kind == "mxfp4" else dtype.itemsize + self.has_zeros
        return num_rows * (-(-num_columns // RUN) * RUN // 2 + num_groups * scale_bytes) + order_bytes


def shard_group_size(group_size: int, part: "Shard") -> int:
    """Where row-parallel shards start inside groups, these are divided, and their scales repeated."""
    if not 0 < group_size < part.shape[1]:
        return len(part.columns)
    return math.gcd(group_size, len(part.columns)) if part.splits_inputs else group_size


def ordered_group_size(group_size: int, part: "Shard") -> int:
    """With activation order, a row-parallel shard has some columns of every group. Each is padded to this."""
    return min(group_size, 32) if part.splits_inputs else group_size


@dataclass(frozen=True)
class ModuleSet:
    """The modules that a config names."""

    names: frozenset[str] = frozenset()
    """Each is a run of whole words in a module's canonical name, such as `mlp.gate` or `model.layers.3`."""
    patterns: tuple[re.Pattern[str], ...] = ()
    """Each matches from the start of a module's name, as the checkpoint may spell it."""

    def __contains__(self, module: str) -> bool:
        if self.names:
            words = module.split(".")
            runs = (".".join(words[first:end]) for end in range(len(words) + 1) for first in range(end))
            if not self.names.isdisjoint(runs):
                return True
        spellings = [module, *other_spellings(module)] if self.patterns else []
        return any(pattern.match(name) for pattern in self.patterns for name in spellings)


ALL_MODULES = ModuleSet(patterns=(re.compile(""),))

Method = Literal["fp8", "compressed-tensors", "awq", "gptq", "gptq_v2", "mxfp4", "bitsandbytes", "on load"]


@dataclass(frozen=True)
class Quantization:
    method: Method
    """How the checkpoint stores a quantized module. `on load`: it stores none, and they are made here."""
    rules: tuple[tuple[ModuleSet, Scheme], ...]
    """The first that names a module counts."""
    ignored: ModuleSet = ModuleSet()
    """Left unquantized, by the config's word. That is often incomplete, so the files have the last word."""

    @property
    def schemes(self) -> list[Scheme]:
        """Each once."""
        return list(dict.fromkeys(scheme for _, scheme in self.rules))

    @property
    def quantizes_head(self) -> bool:
        """Only compressed-tensors lists every linear module that it left alone."""
        return self.method == "compressed-tensors" and self.declared_scheme_of("lm_head") is not None

    def __str__(self) -> str:
        return f"{' and '.join(map(str, self.schemes))} ({self.method})"

    def scheme_of(self, module: str) -> Scheme | None:
        """For a module that is known to be quantized."""
        if len(self.rules) == 1:
            return self.rules[0][1]
        return next((scheme for modules, scheme in self.rules if module in modules), None)

    def declared_scheme_of(self, module: str) -> Scheme | None:
        """By the config alone. None if the module is not quantized."""
        if module in self.ignored:
            return None
        return next((scheme for modules, scheme in self.rules if module in modules), None)

    def stored_scheme_of(self, module: str, unquantized: Container[str] | None) -> Scheme | None:
        """By the files, if it is known which modules they hold `unquantized`."""
        if unquantized is None or self.method == "on load":
            return self.declared_scheme_of(module)
        return None if module in unquantized else self.scheme_of(module)
