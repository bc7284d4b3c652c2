"""What the engine knows of an adapter without holding its tensors. Importing this loads no torch."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from lorakeet.kernels.packed import VocabOverride

SquaredNorms = dict[int, NDArray[np.float32]]
"""DoRA under tensor parallelism: the squared row norms of each row-parallel stack, by its table entry."""


class AdapterMetadata(NamedTuple):
    """The same on every tensor-parallel rank."""

    units: int
    """The packed size on one rank, in `packed.UNIT`s."""
    rank: int
    """The largest LoRA rank of any module."""
    linear_rank: int
    """The largest LoRA rank that `ForwardOps.linear` meets. Experts, embedding and LM head do not count."""
    has_dora_bias_or_norm: bool
    needs_norm_reduction: bool
    """It has DoRA on a row-parallel module, whose norms must be summed over the ranks before packing."""
    vocabulary: "VocabOverride | None"
    warnings: tuple[str, ...] = ()
    """Reasons why it may not answer as its author expects, though it is served."""

    @property
    def num_labels(self) -> int:
        """The outputs of its classification head. 0 if it generates text."""
        return self.vocabulary.score.shape[0] if self.vocabulary and self.vocabulary.score else 0
