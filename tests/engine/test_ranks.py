"""Tensor parallelism, against PEFT."""

import pytest

from tests.support import tiny
from tests.support.engine import TRITON, generate, mixed, running
from tests.support.families import FAMILIES

FORMS = [{"rank": 1}, {"rank": 2}, {"rank": 11}]
DORA = {"rank": 3, "use_dora": True, "target_modules": r".*self_attn\..*proj.*"}
EIGHT_OVER_TWO = ("llama", {"num_attention_heads": 8, "hidden_size": 96, "attention_bias": True})


def model_and_adapters(folder, kind, config):
    model = tiny.save_model(folder, kind, **config)
    forms = enumerate([*FORMS, DORA])
    return model, [tiny.save_adapter(model / str(seed), model, seed=seed, **form) for seed, form in forms]


@pytest.mark.parametrize(
    ("family", "ranks"),
    [(EIGHT_OVER_TWO, 4), (FAMILIES["deepseek"], 2), (FAMILIES["phi-3"], 2)],
    ids=["more ranks than KV heads", "experts and latent attention", "fused projections"],
)
def test_adapters_of_any_rank_give_pefts_answers_on_several_ranks(tmp_path, family, ranks):
    model, adapters = model_and_adapters(tmp_path, *family)
    with running(model, tensor_parallel_size=ranks, threads=1, max_num_batched_tokens=48) as engine:
        engine.stepper.runs_ahead = True
        tiny.assert_matches(generate(engine, mixed([None, *adapters])), model)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "ranks"), [(EIGHT_OVER_TWO, 4), (FAMILIES["deepseek"], 2)])
def test_sharded_triton_kernels_give_them_too(tmp_path, family, ranks):
    model, adapters = model_and_adapters(tmp_path, *family)
    with running(model, tensor_parallel_size=ranks, one_card=True, threads=1, **TRITON) as engine:
        tiny.assert_matches(generate(engine, mixed([None, *adapters])), model)
