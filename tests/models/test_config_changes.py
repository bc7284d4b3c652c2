"""A config value is followed as transformers follows it, or is refused."""

import random

import pytest

from tests.support.config_changes import ChangedModels
from tests.support.families import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_a_changed_field_gives_the_answers_of_transformers_or_is_refused(tmp_path, family):
    models = ChangedModels(tmp_path, family)
    partial_rotary, *others = models.changes
    assert models.outcome(*partial_rotary) == "right"
    for change in random.Random(family).sample(others, 3):
        assert models.outcome(*change) != "wrong", change
