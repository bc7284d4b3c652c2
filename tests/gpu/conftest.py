import gc

import pytest
import torch

from tests.support import tiny

# Llama 3.1 8B, but for its depth and its vocabulary.
WIDE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}


@pytest.fixture(autouse=True)
def _leave_the_gpus_memory_to_other_workers():
    yield
    tiny.forget_bases()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture(scope="session")
def wide_adapters(tmp_path_factory, wide_model):
    forms = [{"rank": 16}, {"rank": 3}, {"rank": 76}, {"rank": 8, "target_modules": ["q_proj", "v_proj"]}]
    return [
        tiny.save_adapter(tmp_path_factory.mktemp("adapter"), wide_model, seed=seed, **form)
        for seed, form in enumerate(forms)
    ]
