"""Seeded random adapters against PEFT: each gives PEFT's answer or is refused, never anything else."""

import random
import re

import pytest

from tests.support import tiny
from tests.support.edits import config, edited, renamed
from tests.support.engine import errors, generate, mixed, running
from tests.support.families import FAMILIES

CASES = 20
BASES = {
    "untied, with biases": ("qwen2", {}),
    "tied, with a vision tower": ("gemma3", {"head_dim": 16}),
    "layer norms": ("phi", {"num_attention_heads": 2}),
    "experts": FAMILIES["qwen3-moe"],
    "recurrent layers": ("qwen3_5_text", FAMILIES["qwen3.5"][1]),
    "shared KV caches": ("gemma4_text", FAMILIES["gemma-4-e2b"][1]),
}
RESPELLINGS = [
    renamed("^", "_orig_mod."),
    renamed(r"^base_model\.model\.", ""),
    renamed(r"^base_model\.model\.", r"\g<0>_orig_mod."),
    renamed(r"layers\.\d\.", r"\g<0>_fsdp_wrapped_module."),
    renamed(r"\.(lora_(embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)\b", r"\g<0>.default"),
]
NOT_SERVED = re.compile("vision|multi_modal|conv1d|embed_tokens_per_layer")
OLD_GEMMA_NAMES = renamed(r"model\.language_model\.", "language_model.model.")


class RandomOptions:
    def __init__(self, model, seed):
        self.rng = random.Random(seed)
        base = tiny.load_base(model)
        weights = dict(base.named_parameters(remove_duplicate=False))
        text = [name for name in weights if not NOT_SERVED.search(name)]
        modules = [name.removesuffix(".weight") for name in text if name.endswith(".weight")]
        self.vocab_layers = [name for name in modules if name.endswith(("embed_tokens", "lm_head"))]
        self.norms = [name for name in modules if weights[f"{name}.weight"].ndim == 1]
        self.linears = [name for name in modules if name not in self.norms + self.vocab_layers]
        self.can_resize = hasattr(base.config, "vocab_size")  # Or else PEFT does not notice the resizing.
        self.can_resize &= not any("embed_tokens_per_layer" in name for name in weights)
        self.experts = [name for name in text if weights[name].ndim == 3]

    def chance(self, probability):
        return self.rng.random() < probability

    def spell(self, name):
        words = name.split(".")
        return ".".join(words[self.rng.randrange(len(words) - name.endswith(".weight")) :])

    def some(self, names, most):
        return sorted({self.spell(self.rng.choice(names)) for _ in range(self.rng.randint(1, most))})

    def patterns(self, values):
        names = self.linears + self.vocab_layers + self.experts + [f"{name}.weight" for name in self.linears]
        forms = [str, str, re.escape, "^{}".format, ".*{}".format]
        return {self.rng.choice(forms)(name): self.rng.choice(values) for name in self.some(names, 12)}

    def targets(self):
        names = self.some(self.linears, 5) + (self.some(self.vocab_layers, 2) if self.chance(0.3) else [])
        return self.rng.choice([names, names, names, "all-linear", f".*({'|'.join(names)})"])

    def of_training(self):
        options = {"rank": self.rng.choice([2, 8, 9]), "target_modules": self.targets()}
        optional = [
            (0.3, "use_rslora", lambda: True),
            (0.2, "use_dora", lambda: True),
            (0.1, "lora_bias", lambda: True),
            (0.1, "fan_in_fan_out", lambda: True),
            (0.3, "ensure_weight_tying", lambda: True),
            (0.2 * self.can_resize, "vocab", lambda: 263),
            (0.3, "bias", lambda: self.rng.choice(["all", "lora_only"])),
            (0.3, "rank_pattern", lambda: self.patterns([1, 3, 16])),
            (0.5, "alpha_pattern", lambda: self.patterns([1, 5, 12])),
            (0.2, "exclude_modules", lambda: self.some(self.linears, 2)),
            (0.1, "layers_to_transform", lambda: [1]),
            (0.4, "modules_to_save", lambda: self.some(self.vocab_layers * 4 + self.norms, 3)),
            (0.2, "trainable_token_indices", self.trainable_tokens),
            (0.2, "target_parameters", lambda: self.some([f"{name}.weight" for name in self.linears], 2)),
            (0.5 * bool(self.experts), "target_parameters", lambda: self.some(self.experts, 3)),
        ]
        return options | {
            field: value() for probability, field, value in optional if self.chance(probability)
        }

    def trainable_tokens(self):
        choices = [list(range(3, 259, 2)), list(range(258, 100, -1))]
        layers = self.rng.sample(self.vocab_layers, self.rng.randint(1, 2))
        by_layer = {name: self.rng.choice(choices) for name in map(self.spell, layers)}
        return self.rng.choice([choices[0], by_layer])

    def of_editing(self):
        """One field of a saved config, as a user might change it."""
        return self.rng.choice(
            [
                {"target_modules": self.targets()},
                {"exclude_modules": self.some(self.linears, 2)},
                {"alpha_pattern": self.patterns([0, 3, 12])},
                {"rank_pattern": self.patterns([2, 8])},
                {"lora_alpha": self.rng.choice([0, -3, 2.5])},
                {"modules_to_save": self.rng.choice([None, self.some(self.vocab_layers + self.norms, 2)])},
                {self.rng.choice(["use_rslora", "use_dora", "ensure_weight_tying"]): self.chance(0.5)},
                {"bias": self.rng.choice(["none", "all"])},
            ]
        )


def peft_answer(model, folder, answer):
    """None if PEFT cannot load the adapter."""
    try:
        return tiny.reference_logprobs(model, folder, answer.request.prompt + answer.tokens)
    except (ValueError, KeyError, RuntimeError, TypeError, AttributeError):
        return None


@pytest.mark.parametrize("base", BASES)
def test_a_random_adapter_gives_pefts_answer_or_is_refused(tmp_path, base):
    kind, shape = BASES[base]
    model = tiny.save_model(tmp_path / "model", kind, **shape)
    options, compared = RandomOptions(model, base), 0
    with running(model) as engine:
        for case in range(CASES):
            training, editing = options.of_training(), options.of_editing()
            try:
                saved = tiny.save_adapter(tmp_path / str(case), model, seed=case, **training)
            except (ValueError, TypeError, AttributeError, KeyError):
                continue  # PEFT rejects this combination.
            respelled = edited(saved, tmp_path / f"{case}-respelled", options.rng.choice(RESPELLINGS))
            old_names = edited(saved, tmp_path / f"{case}-old", OLD_GEMMA_NAMES)
            changed = edited(saved, tmp_path / f"{case}-edited", config(**editing))
            # The folder that is served, the one that PEFT is asked about, and whether a refusal will do.
            checks = [(saved, saved, False), (respelled, saved, False), (changed, changed, True)]
            checks += [(old_names, saved, True)] * (kind == "gemma3")
            answers = generate(engine, mixed([folder for folder, _, _ in checks], (30,), max_tokens=2))
            for answer, (folder, oracle, may_refuse) in zip(answers, checks, strict=True):
                context = folder.name, training, editing, answer.failure
                if answer.failure:
                    assert "cannot be loaded" not in answer.failure.message, context
                    # PEFT leaves a grown layer out of the file when only the other is targeted.
                    rows_missing = "adds 4 tokens, but has no" in answer.failure.message
                    assert may_refuse or rows_missing or peft_answer(model, oracle, answer) is None, context
                elif (wanted := peft_answer(model, oracle, answer)) is not None:
                    assert errors(answer, wanted).max() < 2e-3, context
                    compared += 1
    assert compared >= CASES
