import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infer.text.reply_parts import Kind
from parsers import CALLS, DIALECTS, PARSERS, split

SIGNS = [b"\0", b"\xff", b"\xff" * 8, b"9" * 12, b"-", b"../", b"\\", b'"', b"'", b"{", b"}", b"[", b",", b"\n", b"NaN"]
edits = st.lists(
    st.tuples(st.floats(0, 1), st.booleans(), st.sampled_from(SIGNS) | st.binary(max_size=3)), min_size=1, max_size=3
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@functools.cache
def samples(name):
    return PARSERS[name].samples()


@pytest.mark.parametrize("name", PARSERS)
def test_the_samples_are_valid(tmp_path, name):
    for number, sample in enumerate(samples(name)):
        (file := tmp_path / str(number)).write_bytes(sample)
        assert PARSERS[name].check(file) is None


@pytest.mark.parametrize("name", PARSERS)
@settings(max_examples=60)
@given(number=st.integers(0, 29), edits=edits)
def test_an_edited_input_is_read_or_refused_in_one_line(tmp_path_factory, name, number, edits):
    data = bytearray(samples(name)[number % len(samples(name))])
    for place, overwrites, sign in edits:
        at = int(place * len(data))
        data[at : at + len(sign) * overwrites] = sign
    PARSERS[name].run(bytes(data), tmp_path_factory.mktemp("input"))


@pytest.mark.parametrize(("calling", "text"), CALLS)
def test_each_sample_reply_has_a_call(calling, text):
    assert {(part.kind, part.name) for part in split(calling, text)} == {(Kind.CALL, "f")}


@given(value=values, is_ascii=st.booleans())
def test_any_argument_comes_through_each_notation(value, is_ascii):
    written = json.dumps(value, ensure_ascii=is_ascii)
    replies = [
        (DIALECTS["hermes"], f'<tool_call>{{"name": "f", "arguments": {{"x": {written}}}}}</tool_call>'),
        (DIALECTS["lfm2"], f"<|tool_call_start|>[f(x={written})]<|tool_call_end|>"),
        (DIALECTS["gemma4"], f"<|tool_call>call:f{{x:{written}}}<tool_call|>"),
        (DIALECTS["llama3"], f'{{"name": "f", "parameters": {{"x": {written}}}}}'),
    ]
    for calling, text in replies:
        assert [(part.name, json.loads(part.text)) for part in split(calling, text)] == [("f", {"x": value})]
