"""Tables of launch shapes, and `lorakeet tune`, which writes them."""

import subprocess

import pytest
import torch

from lorakeet.common.errors import LorakeetError
from lorakeet.engine.tuning.candidates import candidates
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import read_table, table_for, tuned_file, write_table
from tests.support.server import LORAKEET


def test_a_table_reads_back_as_it_was_written_and_every_shape_can_be_tuned(tmp_path):
    write_table(path := tuned_file("NVIDIA H100 80GB/HBM3", tmp_path), table := table_for(90))
    assert path == tmp_path / "nvidia-h100-80gb-hbm3.json"
    assert read_table(path) == table
    assert all(len(candidates(name)) > 1 for name in table)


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
    subprocess.run([LORAKEET, "tune", tiny_model, "--only", "extend"], check=True)
    (path,) = tmp_path.iterdir()
    assert read_table(path)["extend/96"] in candidates("extend/96")
    write_table(path, {"extend/96": (last := candidates("extend/96")[-1])})
    assert Gpu.of(torch.device("cuda"), torch.bfloat16).shape("extend/96") == last
