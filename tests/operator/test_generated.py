from pathlib import Path

import pytest

from lorakeet_operator.resources.generate import files


@pytest.mark.parametrize("path", files())
def test_the_committed_file_is_what_the_models_generate(path):
    committed = (Path(__file__).parents[2] / path).read_text()
    assert committed == files()[path], "run `python -m lorakeet_operator.resources.generate`"
