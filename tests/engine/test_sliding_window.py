"""Models with sliding windows, against transformers, in a cache too small for their whole context."""

import pytest

from lorakeet.common.errors import ModelError
from lorakeet.engine.messages import SchedulerStats
from tests.support import tiny
from tests.support.engine import answers, drain, generate, prompt, request, running

BLOCK_BYTES = 2 * 2 * 16 * 12 * 4
"""Of one layer."""
NUM_LAYERS, MAX_MODEL_LEN = 4, 400
SHAPE = {"num_hidden_layers": NUM_LAYERS, "head_dim": 12, "sliding_window": 20}
MODELS = {
    "all layers": ("mistral", SHAPE, 7),
    "three of four layers": ("gemma3_text", SHAPE | {"sliding_window_pattern": 4}, 11),
}
"""The last is the cache's size, in blocks of every layer. The context has 25."""


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    model_type, config, num_blocks = MODELS[request.param]
    folder = tiny.save_model(tmp_path_factory.mktemp("sliding"), model_type, **config)
    return folder, tiny.save_adapter(tmp_path_factory.mktemp("adapter"), folder), num_blocks


def small_cache(folder, num_blocks):
    return running(
        folder,
        kv_cache_bytes=num_blocks * NUM_LAYERS * BLOCK_BYTES,
        max_model_len=MAX_MODEL_LEN,
        max_num_batched_tokens=64,
    )


@pytest.mark.parametrize("overlap", [False, True])
def test_a_context_longer_than_the_cache_is_served_with_prefix_hits_and_preemption(model, overlap):
    folder, adapter, num_blocks = model
    with small_cache(folder, num_blocks) as engine:
        engine.step_loop.overlap = overlap
        assert engine.info.kv_cache_bytes <= num_blocks * NUM_LAYERS * BLOCK_BYTES
        (first,) = generate(engine, [request(prompt(300), adapter, max_tokens=40, logprobs=5)])
        next_turn = first.request.prompt + first.tokens + prompt(10)
        (second,) = generate(engine, [request(next_turn, adapter, max_tokens=50, logprobs=5)])
        crowd = [request(prompt(9, seed), max_tokens=120, logprobs=5) for seed in range(4)]
        for one in crowd:
            engine.send(one)
        events = drain(engine)
    assert (second.started.cached_tokens, len(next_turn + second.tokens)) == (336, MAX_MODEL_LEN)
    stats = [event for event in events if isinstance(event, SchedulerStats)][-1]
    assert (stats.preemptions > 0, stats.kv_usage) == (True, 0)
    tiny.assert_matches([first, second, *answers(crowd, events)], folder)


def test_without_a_window_that_cache_is_too_small(tmp_path):
    folder = tiny.save_model(tmp_path, "mistral", **SHAPE | {"sliding_window": None})
    with pytest.raises(ModelError, match="room for 176 tokens"):
        small_cache(folder, 11)


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "gemma3"])
def test_gemma_2_and_3_refuse_float16(tmp_path, model_type):
    with pytest.raises(ModelError, match=r"overflow float16\. Pass --dtype bfloat16"):
        running(tiny.save_model(tmp_path, model_type, head_dim=12), dtype="float16")
