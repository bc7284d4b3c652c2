"""Prompts and answer lengths as uneven as a chat service's. `benchmarks.engine chat` sends the same ones."""

import numpy as np

_FIRST_TOKEN, _MAX_ZIPF = 100, 100_000


def chat_traffic(rng: np.random.Generator, count: int, vocab_size: int) -> list[tuple[list[int], int]]:
    """Each request's token ids, which repeat as words do, and its number of output tokens."""
    prompt_lens = rng.lognormal(6.6, 0.9, count).clip(16, 8000).astype(int)
    output_lens = rng.lognormal(5, 0.7, count).clip(8, 600).astype(int).tolist()
    prompts = [_FIRST_TOKEN + np.minimum(rng.zipf(1.2, length), _MAX_ZIPF) for length in prompt_lens]
    return [
        ((prompt % vocab_size).tolist(), length) for prompt, length in zip(prompts, output_lens, strict=True)
    ]
