"""Which part of each of a model's matrices one rank holds, and which of them it stacks.

Loading the base and packing an adapter both follow this, so they cannot disagree.
"""

from dataclasses import dataclass
from functools import cached_property

from lorakeet.common.errors import ModelError
from lorakeet.kernels.backend import Heads
from lorakeet.models.spec import ModelSpec


@dataclass(frozen=True)
class Part:
    """One rank's share of a linear module of the checkpoint."""

    module: str
    shape: tuple[int, int]
    """Of the whole weight: outputs, inputs."""
    rows: slice
    columns: slice
    bias: bool

    @property
    def outputs(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def inputs(self) -> int:
        return int(self.columns.stop - self.columns.start)


@dataclass(frozen=True)
class Layout:
    """The projections that read the residual are split by outputs, and those that write it by inputs."""

    spec: ModelSpec
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        spec = self.spec
        if not self._divides(self.ranks):
            fitting = [str(ranks) for ranks in range(1, 17) if self._divides(ranks)]
            raise ModelError(
                f"{spec.query_heads} attention heads over {spec.kv_heads} KV heads and an MLP of "
                f"{spec.intermediate} cannot be split among {self.ranks} ranks. "
                f"These tensor parallel sizes work: {', '.join(fitting)}"
            )

    def _divides(self, ranks: int) -> bool:
        spec = self.spec
        whole_groups = spec.kv_heads % ranks == 0 or ranks % spec.kv_heads == 0
        return whole_groups and spec.query_heads % ranks == 0 and spec.intermediate % ranks == 0

    @cached_property
    def heads(self) -> Heads:
        """Where ranks outnumber KV heads, several hold the same one."""
        spec = self.spec
        kv = max(spec.kv_heads // self.ranks, 1)
        return Heads(spec.query_heads // self.ranks, kv, spec.head_size, spec.head_size**-0.5)

    @cached_property
    def vocab_share(self) -> int:
        return -(-self.spec.vocab // self.ranks)

    @cached_property
    def vocab(self) -> slice:
        first = self.rank * self.vocab_share
        return slice(first, min(first + self.vocab_share, self.spec.vocab))

    @cached_property
    def projections(self) -> list[tuple[Part, ...]]:
        """For each layer in turn: queries, keys and values; attention's output; gate and up; down."""
        return [parts for layer in range(self.spec.layers) for parts in self._layer(f"model.layers.{layer}")]

    @cached_property
    def parts(self) -> list[Part]:
        """In the order of an adapter's table."""
        return [part for parts in self.projections for part in parts]

    @cached_property
    def parameters(self) -> int:
        tables = (1 if self.spec.tied else 2) * self.vocab_share * self.spec.hidden
        return tables + sum(part.outputs * part.inputs for part in self.parts)

    def _layer(self, prefix: str) -> list[tuple[Part, ...]]:
        spec, size = self.spec, self.spec.head_size
        hidden = slice(0, spec.hidden)
        first_kv = self.rank * spec.kv_heads // self.ranks
        kv = spec.kv_heads * size, slice(first_kv * size, (first_kv + self.heads.kv) * size)
        queries, inner = self._share(spec.query_heads * size), self._share(spec.intermediate)

        def reader(name: str, outputs: tuple[int, slice], bias: bool) -> Part:
            return Part(f"{prefix}.{name}", (outputs[0], spec.hidden), outputs[1], hidden, bias)

        def writer(name: str, inputs: tuple[int, slice], bias: bool) -> Part:
            return Part(f"{prefix}.{name}", (spec.hidden, inputs[0]), hidden, inputs[1], bias)

        return [
            (
                reader("self_attn.q_proj", queries, spec.attention_bias),
                reader("self_attn.k_proj", kv, spec.attention_bias),
                reader("self_attn.v_proj", kv, spec.attention_bias),
            ),
            (writer("self_attn.o_proj", queries, spec.attention_bias),),
            (reader("mlp.gate_proj", inner, spec.mlp_bias), reader("mlp.up_proj", inner, spec.mlp_bias)),
            (writer("mlp.down_proj", inner, spec.mlp_bias),),
        ]

    def _share(self, width: int) -> tuple[int, slice]:
        return width, slice(self.rank * width // self.ranks, (self.rank + 1) * width // self.ranks)
