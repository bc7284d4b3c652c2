"""Large bodies take another path through the parser, and must give the same values."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.api import limits, parsing
from lorakeet.api.errors import ApiError

IDS = list(range(300_000))


@pytest.mark.parametrize("separators", [(",", ":"), (" ,\n", " : ")])
@pytest.mark.parametrize("prompt", [IDS, [IDS, [], [7], IDS]], ids=["flat", "nested"])
def test_long_lists_of_token_ids_are_parsed_exactly(prompt, separators):
    body = {"stop": ['"], ['], "prompt": prompt, "n": 2}
    assert parsing.parse(json.dumps(body, separators=separators).encode()) == body


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [[]] * 300_000},
        {"prompt": [*IDS, 2**31]},
        {"prompt": [*IDS, -1]},
        {"prompt": [*IDS, 0.5]},
        {"prompt": [[1], *IDS, [1]]},
        {"prompt": [[IDS]]},
        {"prompt": "a", "metadata": IDS},
        {"metadata": [10**4000] * 300},
        IDS,
    ],
    ids=range(9),
)
def test_any_other_mass_of_values_is_refused_with_the_limit(body):
    with pytest.raises(ApiError, match=f"{limits.JSON_VALUES:,}"):
        parsing.parse(json.dumps(body).encode())


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.text('\\",[{:1a', min_size=1, max_size=7), st.integers(0, 3))
def test_what_is_inside_strings_does_not_count_as_values(text, shift):
    body = {"prompt": "x" * shift + text * 300_000}
    assert parsing.parse(json.dumps(body).encode()) == body
    with pytest.raises(ApiError, match="keys and values"):
        parsing.parse(json.dumps(body | {"user": [0] * limits.JSON_VALUES}).encode())
