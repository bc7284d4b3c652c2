"""`lorakeet adapter check`, as a user runs it."""

import shutil
import subprocess

import pytest

from tests.support import tiny
from tests.support.edits import config, edited
from tests.support.server import LORAKEET


@pytest.fixture
def check(tiny_model, tmp_path):
    """The model's folder has no weights."""
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    return lambda adapter: subprocess.run(
        [LORAKEET, "adapter", "check", adapter, "--model", model], capture_output=True, text=True, check=False
    )


def test_it_prints_rank_targets_features_and_memory(check, tiny_model, tmp_path):
    form = {"target_modules": ["q_proj", "v_proj"], "use_dora": True, "rank_pattern": {"v_proj": 2}}
    done = check(tiny.save_adapter(tmp_path / "good", tiny_model, vocab=262, **form))
    assert done.returncode == 0, done.stderr
    facts = dict(line.split(maxsplit=1) for line in done.stdout.splitlines()[1:])
    assert facts["rank"] == "2 to 8"
    assert facts["targets"] == "q_proj (2), v_proj (2)"
    assert facts["features"].startswith("DoRA, ranks or alphas by module, 3 added tokens")
    assert facts["memory"].startswith("0.08 MiB in bfloat16")


def test_it_says_what_is_skipped_and_gives_each_warning(tmp_path):
    model = tiny.save_model(tmp_path / "model", "gemma3", head_dim=16)
    saved = tiny.save_adapter(tmp_path / "saved", model, target_modules=["q_proj", "v_proj"])
    adapter = edited(saved, tmp_path / "adapter", config(base_model_name_or_path="org/other", mystery=1))
    output = subprocess.check_output([LORAKEET, "adapter", "check", adapter, "--model", model], text=True)
    rows = [line.split(maxsplit=1) for line in output.splitlines()]
    *_, skipped, base, unknown = (row for row in rows if row[0] != "revision")
    assert skipped == ["skipped", "4 tensors of vision_tower, which text never runs"]
    assert (base[0], unknown[0]) == ("warning", "warning")
    assert "'org/other'" in base[1]
    assert "mystery" in unknown[1]


def test_it_names_the_cause_of_a_refusal(check, tmp_path):
    other = tiny.save_model(tmp_path / "other", hidden_size=48)
    done = check(tiny.save_adapter(tmp_path / "bad", other))
    assert (done.returncode, done.stdout) == (1, "")
    assert "q_proj has 48 inputs, but the base model has 72" in done.stderr
    assert "Traceback" not in done.stderr
