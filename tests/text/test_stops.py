import pytest
from hypothesis import given
from hypothesis import strategies as st

from infer.errors import InferError
from infer.text import StopMatcher

stop_lists = st.lists(st.text("ab.", min_size=1, max_size=4), max_size=3)
piece_lists = st.lists(st.text("ab.c", max_size=4), max_size=8)


def before_first_stop(text, stops):
    """The outcome of looking for a stop string after every character."""
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


def test_the_start_of_a_stop_string_waits_until_it_is_decided():
    matcher = StopMatcher(["day, Fri"])
    assert [matcher.push(piece) for piece in (" Thursday", ",", " Friday", ",")] == [" Thurs", "", "", ""]
    assert matcher.stopped
    assert matcher.flush() == ""


@given(stop_lists, piece_lists)
def test_the_outcome_does_not_depend_on_the_cuts(stops, pieces):
    matcher = StopMatcher(stops)
    sent = "".join(map(matcher.push, pieces)) + matcher.flush()
    assert (sent, matcher.stopped) == before_first_stop("".join(pieces), stops)


@given(stop_lists, piece_lists)
def test_only_the_start_of_a_stop_string_is_held_back(stops, pieces):
    matcher = StopMatcher(stops)
    for piece in pieces:
        matcher.push(piece)
    held = matcher.flush()
    assert not held or any(stop.startswith(held) for stop in stops)


@pytest.mark.parametrize("stop", ["", None, 7])
def test_a_stop_string_must_be_text(stop):
    with pytest.raises(InferError, match="cannot be a stop string"):
        StopMatcher(["fine", stop])


@pytest.mark.parametrize(
    ("stop", "text"), [("<|im_start|>", "a\n"), ("\n<|im_start|>c", "a\nb"), ("<|im_start|>z", "a\nb\nc")]
)
def test_a_stop_string_may_name_a_control_token(puppet, stop, text):
    reply = puppet().say("a\n<|im_start|>b\n<|im_start|>c", prompt="Hi", stop=stop)
    assert (reply.text, reply.stop) == (text, None if "z" in stop else stop)
