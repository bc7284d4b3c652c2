"""What a pod's memory limit leaves for the KV cache and for adapters."""

import pytest

from benchmarks.workload import write_model
from lorakeet.common.errors import ModelError
from lorakeet.engine.budget import plan
from lorakeet.engine.config import EngineConfig
from lorakeet.engine.structured.limits import HOST_MEMORY_BYTES
from lorakeet.workers.fork_server import TOTAL_MEMORY_BYTES

SMOLLM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def budget_for(folder, mebibytes, **config):
    model = write_model(folder, "llama-8b", **SMOLLM2_135M)
    return plan(EngineConfig(model=str(model), device="cpu", memory_limit_bytes=mebibytes << 20, **config))[1]


@pytest.mark.parametrize(("mebibytes", "max_model_len"), [(1728, None), (1920, 2048), (2368, 8192)])
def test_a_small_pod_starts_though_the_grammar_workers_ceiling_does_not_fit(
    tmp_path, mebibytes, max_model_len
):
    assert budget_for(tmp_path, mebibytes, max_model_len=max_model_len).max_model_len >= (max_model_len or 32)


def test_setting_memory_aside_does_not_shorten_a_small_pods_context(tmp_path):
    assert budget_for(tmp_path, 2368).max_model_len == 8192


def test_a_larger_pod_sets_the_workers_memory_aside(tmp_path):
    budget = budget_for(tmp_path, 9216)
    kv_cache = sum(30 * spec.block_bytes * blocks for spec, blocks in budget.num_blocks.items())
    used = budget.weight_bytes + budget.adapter_device_bytes + budget.adapter_host_bytes + kv_cache
    assert budget.max_model_len == 8192
    assert budget.memory_bytes - used > (1 << 30) + HOST_MEMORY_BYTES + TOTAL_MEMORY_BYTES


def test_a_pod_that_is_too_small_is_told_what_takes_the_memory(tmp_path):
    with pytest.raises(ModelError, match=r"does not fit.*weights take 0\.5 GiB"):
        budget_for(tmp_path, 1024)
