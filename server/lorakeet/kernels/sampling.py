"""One step's sampling settings, as the host describes them to a back end. Importing this loads no torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorakeet.kernels.batch import Ints

INVALID_TOKEN = -1
"""Sampled for a row whose logits hold NaN or +inf."""

IN_PROMPT, IN_OUTPUT = 1, 2
"""A token's entry in the token counts is IN_PROMPT if the prompt holds it, plus IN_OUTPUT for each time that
it has been generated."""


class SamplingRow(NamedTuple):
    """The settings of one row of logits. They apply in this order: penalties, biases, the grammar's bitmask,
    temperature, top-k, and then top-p and min-p. The defaults are plain greedy sampling."""

    seed: int = 0
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: int = 0
    """0 keeps every token. Tokens that tie with the k-th are kept."""
    counts_row: int = -1
    """Its row of the token counts, to which the sampled token is added. -1 if it has no penalties."""
    bitmask_row: int = -1
    bias_start: int = 0
    """With `bias_end`, its slice of the batch's biases. No token occurs twice in it."""
    bias_end: int = 0
    padding: int = 0
    """Keeps the next row's seed aligned to 8 bytes."""


SAMPLING_ROW = np.dtype(
    [
        (name, "i8" if name == "seed" else "f4" if kind is float else "i4")
        for name, kind in SamplingRow.__annotations__.items()
    ]
)


@dataclass(frozen=True)
class SamplingMetadata:
    rows: NDArray[Any]
    """One SAMPLING_ROW for each row of the logits."""
    bias_token_ids: Ints
    bias_values: NDArray[np.float32]
    bitmasks: Ints
    """[rows with a grammar, ceil(vocab / 32)]. Token t is allowed if bit t % 32 of word t // 32 is set."""
