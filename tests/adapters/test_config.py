"""Every field of PEFT's `LoraConfig` is settled, and names in a config match as they do in PEFT."""

import dataclasses
import random
import re

import peft
import pytest
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from lorakeet.adapters import config as ours
from lorakeet.adapters.patterns import PatternDict, RegexMatcher
from lorakeet.adapters.summary import check
from lorakeet.adapters.targets import Targets
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec
from tests.support import tiny
from tests.support.engine import generate, mixed, running

PEFT_FIELDS = {field.name: field for field in dataclasses.fields(peft.LoraConfig)}


@pytest.mark.parametrize("field", PEFT_FIELDS)
def test_each_field_of_pefts_config_is_served_or_ignored_or_refused(field):
    """When this fails for a new field, read what PEFT does with it, and add it to one of the three."""
    places = ours.LoraConfig.__struct_fields__, ours.IGNORED_FIELDS, ours.REFUSED_FIELDS
    assert sum(field in place for place in places) == 1


def test_each_of_pefts_initializations_is_known_to_keep_or_to_change_the_base():
    names = re.findall(r"['\"](\w+)", str(PEFT_FIELDS["init_lora_weights"].type))
    assert "gaussian" in names
    for name in names:
        assert (name in ours.INITS_THAT_KEEP_THE_BASE) != name.startswith(ours.INITS_THAT_CHANGE_THE_BASE), (
            name
        )


def test_options_that_matter_only_in_training_give_pefts_answer(tiny_model, tmp_path):
    forms = [
        {"lora_dropout": 0.5, "fan_in_fan_out": True, "use_qalora": True, "qalora_group_size": 4},
        *({"init_lora_weights": name} for name in (False, "gaussian", "eva", "orthogonal", "nora")),
        {"velora_config": {"num_groups": 4}},
        {"monteclora_config": {"num_samples": 2}},
    ]
    folders = [
        tiny.save_adapter(tmp_path / str(seed), tiny_model, seed=seed, **form)
        for seed, form in enumerate(forms)
    ]
    with running(tiny_model) as engine:
        tiny.assert_matches(generate(engine, mixed(folders, (20,))), tiny_model)
    assert "VeLoRA" in check(folders[-2], read_spec(tiny_model), torch.float32)["skipped"]


def random_name(rng, names):
    """The end of a module's name, at times cut inside a word."""
    words = rng.choice(names).split(".")
    name = ".".join(words[rng.randrange(len(words)) :])
    return name[2:] if rng.random() < 0.15 else name


def random_pattern(rng, names):
    name = random_name(rng, names)
    return rng.choice(
        [
            name,
            name,
            re.escape(name),
            f"^{name}",
            f"{name}$",
            f".*{name}",
            name.replace("_", "."),
            f"{name}|o_proj",
        ]
    )


def test_rank_and_alpha_patterns_choose_the_key_that_peft_chooses(tiny_model):
    rng, names = random.Random(0), list(Layout(read_spec(tiny_model)).shapes)
    for _ in range(500):
        values = {random_pattern(rng, names): index for index in range(rng.randint(1, 6))}
        patterns = PatternDict("rank_pattern", values, RegexMatcher(len(names)))
        for name in names:
            assert patterns.get(name, None) == values.get(get_pattern_key(values, name)), (values, name)


def test_the_targeted_modules_are_those_that_peft_targets(tiny_model):
    rng, layout = random.Random(0), Layout(read_spec(tiny_model))
    names, targeted = [*layout.shapes, "lm_head", "model.embed_tokens"], 0

    def names_or_regex():
        if rng.random() < 0.3:
            return ".*" * rng.randrange(2) + random_pattern(rng, names)
        return [random_name(rng, names) for _ in range(rng.randint(1, 5))]

    for _ in range(1000):
        fields = {"target_modules": names_or_regex()}
        if rng.random() < 0.4:
            fields["exclude_modules"] = names_or_regex()
        if isinstance(fields["target_modules"], list) and rng.random() < 0.5:
            fields["layers_to_transform"] = rng.choice([0, 1, [0], [1, 5], []])
            fields["layers_pattern"] = rng.choice(
                [[], "", "layers", "h", ["h", "layers"], "model.layers", "l.*s"]
            )
        targets, theirs = Targets(ours.LoraConfig(**fields), layout, names), peft.LoraConfig(**fields)
        for name in names:
            expected = bool(check_target_module_exists(theirs, name))
            assert targets.targets_module(name) == expected, (fields, name)
            targeted += expected
    assert targeted > 1000
