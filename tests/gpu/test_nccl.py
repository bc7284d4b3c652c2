"""Tensor parallelism with NCCL and CUDA graphs, with the ranks sharing one GPU."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.support import tiny
from tests.support.engine import generate, mixed, request, running
from tests.support.families import FAMILIES
from tests.support.processes import descendants, is_gone
from tests.support.server import wait_until

pytestmark = pytest.mark.gpu

CONFIG = {"device": "cuda", "dtype": "float32", "share_gpu": True, "threads": 4, "max_num_batched_tokens": 48}
FORMS = [{"rank": 1}, {"rank": 11}, {"rank": 3, "use_dora": True, "target_modules": r".*self_attn\..*proj.*"}]
EIGHT_HEADS_OVER_TWO = ("llama", {"num_attention_heads": 8, "hidden_size": 96, "attention_bias": True})


@pytest.mark.parametrize(("family", "tp_size"), [(EIGHT_HEADS_OVER_TWO, 4), (FAMILIES["deepseek"], 2)])
def test_ranks_replay_graphs_give_pefts_answers_and_shut_down_cleanly(tmp_path, family, tp_size, caplog):
    model = tiny.save_model(tmp_path, family[0], **family[1])
    adapters = [
        tiny.save_adapter(model / str(seed), model, seed=seed, **form) for seed, form in enumerate(FORMS)
    ]
    with running(model, tensor_parallel_size=tp_size, max_num_seqs=4, **CONFIG) as engine:
        workers = multiprocessing.active_children()
        answers = generate(engine, mixed([None, *adapters]))
        with torch.profiler.profile() as profile:
            generate(engine, [request([5], adapters[0], max_tokens=3)])
    names = [event.name for event in profile.events()]
    assert names.count("cudaGraphLaunch") == 3
    assert any(name.startswith("ncclDevKernel_AllReduce") for name in names)
    assert [worker.exitcode for worker in workers] == [0] * (tp_size - 1)
    assert not torch.distributed.is_initialized()
    assert "did not shut down" not in caplog.text
    tiny.assert_matches(answers, model)


def test_when_a_rank_dies_the_engine_says_so_and_ends(tiny_model):
    command = [
        sys.executable,
        "-m",
        "tests.support.tp_engine",
        tiny_model,
        json.dumps(CONFIG | {"max_num_seqs": 1}),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as engine:
        try:
            rank = int(next(line for line in engine.stdout if line.strip().isdigit()))
            family = descendants(engine.pid)
            os.kill(rank, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                engine.communicate(timeout=30)
        finally:
            engine.kill()
        _, log = engine.communicate(timeout=30)
    assert engine.returncode == 1, log
    assert "Rank 1 was killed by SIGKILL" in log
    wait_until(lambda: all(map(is_gone, family)), 30)
