"""Tuning tables, and `lorakeet tune`, which writes them."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from lorakeet.common.errors import LorakeetError
from lorakeet.engine.tuning.candidates import candidates
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig, read_table, table_for, tuned_file, write_table
from tests.support.server import LORAKEET


def test_a_table_reads_back_as_it_was_written_and_every_config_can_be_tuned(tmp_path):
    write_table(path := tuned_file("NVIDIA H100 80GB/HBM3", tmp_path), table := table_for(90))
    assert path == tmp_path / "nvidia-h100-80gb-hbm3.json"
    assert read_table(path) == table
    assert all(len(candidates(name)) > 1 for name in table)


def test_a_table_that_the_first_release_saved_is_read_whole():
    path = Path(__file__).with_name("table-saved-by-0.1.0.json")
    table = read_table(path)
    assert len(table) == len(json.loads(path.read_text()))
    assert all(candidates(name) for name in table)
    assert table["prefill/256"] == LaunchConfig(block_m=64, block_n=32)
    assert table["matmul/16/deep/many"] == LaunchConfig(
        block_n=64, block_k=128, num_stages=4, programs_per_sm=2, maxnreg=160
    )
    assert table["fused_lora/few"] == LaunchConfig(
        block_n=256, block_k=256, num_stages=3, programs_per_sm=0.5
    )


@pytest.mark.parametrize("text", ["{", '{"decode/128": {"columns": 33}}', '{"decode/128": {"colour": 16}}'])
def test_a_broken_table_says_how_to_get_rid_of_it(tmp_path, text):
    (path := tmp_path / "card.json").write_text(text)
    with pytest.raises(LorakeetError, match="Delete it, or run `lorakeet tune`"):
        read_table(path)


def test_tuning_without_a_gpu_says_so(tiny_model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([LORAKEET, "tune", tiny_model], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "needs a CUDA device" in done.stderr


@pytest.mark.gpu
def test_the_engine_picks_up_what_tuning_saves(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAKEET_SHAPES_DIR", str(tmp_path))
    subprocess.run([LORAKEET, "tune", tiny_model, "--only", "extend/"], check=True)
    (path,) = tmp_path.iterdir()
    assert read_table(path)["prefill/96"] in candidates("prefill/96")
    write_table(path, {"prefill/96": (last := candidates("prefill/96")[-1])})
    assert Gpu.of(torch.device("cuda"), torch.bfloat16).config("prefill/96") == last
