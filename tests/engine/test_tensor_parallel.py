"""Tensor parallelism, against PEFT."""

import multiprocessing
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import openai
import pytest
import torch

from tests.support import tiny
from tests.support.engine import errors, generate, mixed, running
from tests.support.families import FAMILIES
from tests.support.processes import descendants, is_gone
from tests.support.server import Server, wait_until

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
        engine.step_loop.overlap = True
        workers = multiprocessing.active_children()
        tiny.assert_matches(generate(engine, mixed([None, *adapters])), model)
    assert [worker.exitcode for worker in workers] == [0] * (ranks - 1)


GEMMA_4 = FAMILIES["gemma-4-moe"][1] | FAMILIES["gemma-4-e2b"][1]


@pytest.mark.parametrize(
    "family",
    [FAMILIES["qwen3.5-moe"], ("gemma4_text", GEMMA_4), FAMILIES["gpt-oss"], FAMILIES["olmo-3"]],
    ids=[
        "recurrent state",
        "per-layer embeddings and side experts",
        "sinks and expert biases",
        "wide QK-norm",
    ],
)
def test_the_layers_that_llama_lacks_give_pefts_answers_on_two_ranks(tmp_path, family):
    model = tiny.save_model(tmp_path, family[0], **family[1])
    form = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    if family is FAMILIES["olmo-3"]:
        form = {"modules_to_save": ["q_norm", "k_norm"]}
    adapters = [tiny.save_adapter(model / "all", model, rank=3, **form)]
    if family is FAMILIES["qwen3.5-moe"]:
        adapters += tiny.save_split_qkv_adapter(model, model)
    with running(model, tensor_parallel_size=2, threads=1, max_num_batched_tokens=48) as engine:
        engine.step_loop.overlap = True
        found = generate(engine, mixed(adapters, (60,)))
    # PEFT cannot load the split adapter, so the whole one is its reference.
    for answer, adapter in zip(found, [*adapters[:2], *adapters[1:2]], strict=False):
        tokens = answer.request.prompt + answer.tokens
        assert errors(answer, tiny.reference_logprobs(model, adapter, tokens)).max() < 1e-3


def test_lora_adds_no_collective(tiny_model, tiny_adapters):
    def collectives(adapter):
        generate(engine, mixed([adapter]))
        with torch.profiler.profile() as profile:
            generate(engine, mixed([adapter]))
        return Counter(event.name for event in profile.events() if event.name.startswith("c10d::"))

    with running(tiny_model, tensor_parallel_size=2, threads=1) as engine:
        base = collectives(None)
        assert base["c10d::allreduce_"] == 4 * (1 + 2 * 2)
        assert collectives(tiny_adapters["large"]) == base


def test_when_the_step_loop_is_first_to_find_a_rank_dead_the_engine_still_says_so(tiny_model):
    script = """
import multiprocessing, sys
from lorakeet.engine.executor import Executor
from tests.support.engine import generate, request, running

Executor._receive_outcomes = lambda _: None
with running(sys.argv[1], tensor_parallel_size=2, threads=1) as engine:
    (rank,) = multiprocessing.active_children()
    rank.kill()
    rank.join()
    generate(engine, [request([5])])
"""
    ended = subprocess.run([sys.executable, "-c", script, tiny_model], capture_output=True, text=True)
    assert ended.returncode == 1
    assert "Rank 1 was killed by SIGKILL" in ended.stderr


def test_a_server_with_two_ranks_stops_with_nothing_to_clean_up(tiny_model, tmp_path):
    with Server(tiny_model, "--tensor-parallel-size=2", folder=tmp_path) as server:
        family = descendants(server.process.pid)
        server.process.terminate()
        assert server.process.wait(30) == 0
        wait_until(lambda: all(map(is_gone, family)), 30)
    assert "leaked" not in server.log


def test_when_a_rank_dies_requests_get_an_error_and_no_process_is_left(tiny_model, tmp_path):
    with Server(tiny_model, "--tensor-parallel-size=2", folder=tmp_path) as server:
        family = descendants(server.process.pid)
        (rank,) = [
            pid for pid in family if "--multiprocessing-fork" in Path(f"/proc/{pid}/cmdline").read_text()
        ]
        asked = {"model": "base", "prompt": "Hi", "max_tokens": 500, "extra_body": {"ignore_eos": True}}
        stream = server.openai.completions.create(stream=True, **asked)
        next(stream)
        os.kill(rank, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="engine"):
            list(stream)
        assert server.process.wait(30) == 1
    assert "Rank 1 was killed by SIGKILL" in server.log
    wait_until(lambda: all(map(is_gone, family)), 30)
