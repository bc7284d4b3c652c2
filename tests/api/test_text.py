"""Stop strings in streamed text."""

from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.api.text.stop_strings import StopStringMatcher

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@seeded
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_text_is_streamed_up_to_the_first_stop_string_as_early_as_possible(pieces, stops):
    matcher, seen, passed = StopStringMatcher(stops), "", ""
    for piece in pieces:
        seen += piece
        text, stop, rest = matcher.feed(piece)
        passed += text
        if stop:
            assert passed + stop + rest == seen
            assert stop in stops
            assert not any(each in (passed + stop)[:-1] for each in stops)
            return
        starts = [at for at in range(len(seen)) if any(each.startswith(seen[at:]) for each in stops)]
        assert passed == seen[: min(starts, default=len(seen))]
        assert not any(each in seen for each in stops)
