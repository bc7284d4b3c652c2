"""Changes one field of a family's config.json at a time. Each model must match transformers or be refused.

    python -m tests.support.config_changes [FAMILY...]

The tests try a few changes for each family. This tries them all, for a new family or a new transformers.
"""

import copy
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import transformers
from transformers import AutoConfig, PreTrainedConfig

from lorakeet.common.errors import ModelError
from tests.support import tiny
from tests.support.engine import errors, generate, mixed, running
from tests.support.families import FAMILIES, LLAMA_3, YARN

LEFT_OUT = ...
_NOT_VARIED = {
    "vocab_size",
    "rope_parameters",
    *(field.name for field in dataclasses.fields(PreTrainedConfig)),
}
_ZERO_IS_NONE = {"sliding_window", "attn_logit_softcapping", "final_logit_softcapping"}
"""transformers then attends to nothing, or divides by zero."""
_PARTIAL = {"partial_rotary_factor": 0.5}
_ROPES = [
    {"rope_type": "default"} | _PARTIAL,
    {"rope_type": "default", "rope_theta": 50.0},
    *({"rope_type": kind, "factor": 2.0} for kind in ("linear", "dynamic", "proportional")),
    *({"rope_type": kind, "factor": 2.0} | _PARTIAL for kind in ("linear", "proportional")),
    YARN,
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    YARN | {"attention_factor": 1.5, "beta_fast": 8, "beta_slow": 2},
    LLAMA_3 | {"original_max_position_embeddings": 32},
]


def _other_values(value):
    match value:
        case bool():
            return [not value, None, LEFT_OUT]
        case int():  # A size that is left out would be the published model's.
            return [2 * value, value + 1, 0, None]
        case float():
            return [0.3 if value < 0.1 else 3 * value, 0.0, None, LEFT_OUT]
        case str():
            return ["silu", "gelu", "gelu_pytorch_tanh", "relu", None, LEFT_OUT]
        case list():
            return [value[::-1], value[:1] * len(value), value[-1:] * len(value), None, LEFT_OUT]
    return [True, 2, 0.5]


class ChangedModels:
    def __init__(self, folder, family):
        kind, config = FAMILIES[family]
        self._folder = tiny.save_model(folder, kind, **config | {"vocab_size": tiny.SHAPE["vocab_size"]})
        self._saved = json.loads((folder / "config.json").read_bytes())
        text = AutoConfig.from_pretrained(folder).get_text_config()
        values = text.to_dict()
        rope = {
            key: one
            for key, one in text.rope_parameters.items()
            if key not in ("short_factor", "long_factor")
        }
        self.changes = [
            ("rope_parameters", rope | new if "rope_type" in rope else {key: rope[key] | new for key in rope})
            for new in _ROPES
        ]
        """Each is a field and its new value. The first sets a partial rotary factor."""
        for name in sorted({field.name for field in dataclasses.fields(text)} - _NOT_VARIED):
            others = _other_values(values.get(name))
            self.changes += [(name, one) for one in others if not (one == 0 and name in _ZERO_IS_NONE)]

    def outcome(self, name, value):
        fields = copy.deepcopy(self._saved)
        text = fields.get("text_config", fields)
        text[name] = value
        if value is LEFT_OUT:
            del text[name]
        file = self._folder / "config.json"
        file.write_text(json.dumps(fields))
        tiny.forget_bases()
        try:
            tiny.save_weights(self._folder, AutoConfig.from_pretrained(self._folder))
            file.write_text(json.dumps(fields))
            tiny.reference_logprobs(self._folder, None, [3, 4])
        except Exception:  # transformers raises whatever its validators or the shapes lead to.
            return "invalid"
        try:
            with running(self._folder, max_num_batched_tokens=32) as engine:
                (answer,) = generate(engine, mixed([None], max_tokens=2))
        except ModelError:
            return "refused"
        return "right" if errors(answer, tiny.reference_for(answer, self._folder)).max() < 1e-3 else "wrong"


def main():
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    wrong = []
    for family in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            models = ChangedModels(Path(folder), family)
            outcomes = [models.outcome(*change) for change in models.changes]
        print(family, {outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))}, flush=True)
        pairs = zip(models.changes, outcomes, strict=True)
        wrong += [f"{family} is wrong with {change}" for change, outcome in pairs if outcome == "wrong"]
    sys.exit("\n".join(wrong) or 0)


if __name__ == "__main__":
    main()
