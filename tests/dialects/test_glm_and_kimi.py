"""Calls as GLM and Kimi K2 write them."""

import pytest

from infer.text.testing import parse_reply
from puppets import DIALECTS

TOOLS = {"f": {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}, "a": {"type": "array"}}}, "g.h": {}}
GLM = "<tool_call> <arg_key> <arg_value> <think>"
KIMI = "<|tool_calls_section_begin|> <|tool_call_argument_begin|>"


def glm(name, gap="", **arguments):
    pairs = (f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}" for key, value in arguments.items())
    return f"<tool_call>{name}{gap}{''.join(pairs)}</tool_call>"


def kimi(*calls):
    written = (f"<|tool_call_begin|>{id}<|tool_call_argument_begin|>{body}<|tool_call_end|>" for id, body in calls)
    return f"<|tool_calls_section_begin|>{''.join(written)}<|tool_calls_section_end|>"


@pytest.mark.parametrize(
    ("template", "output", "text", "calls"),
    [
        (GLM, "Wait." + glm("f", n=1, s="02") + glm("g.h"), "Wait.", [("f", {"n": 1, "s": "02"}), ("g.h", {})]),
        (GLM, glm("f", "\n", a='[1, "x"]', n="many"), "", [("f", {"a": [1, "x"], "n": "many"})]),
        (GLM, glm("f", s='\n "a" </arg_value> b\n'), "", [("f", {"s": '\n "a" </arg_value> b\n'})]),
        (GLM, glm("f", n=1).removesuffix("</tool_call>"), "", [("f", {"n": 1})]),
        (GLM, '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>', "", [("f", {"n": 1})]),
        (GLM, glm("unknown", n=1), None, []),
        (GLM, "<tool_call>f is a tool</tool_call>", None, []),
        (GLM, "<tool_call>f<arg_key>s</arg_key><arg_value>cut sh", None, []),
        (KIMI, "So." + kimi(("functions.f:0", '{"n": 1}'), ("g.h:12", "{}")), "So.", [("f", {"n": 1}), ("g.h", {})]),
        (KIMI, kimi(("functions.unknown:0", "{}")), None, []),
    ],
)
def test_calls_are_read_and_all_else_is_text(template, output, text, calls):
    assert parse_reply(DIALECTS, template, output, TOOLS) == ("", output if text is None else text, calls)


def test_glm_reasons_before_it_calls():
    assert parse_reply(DIALECTS, GLM, "<think>Hm.</think>" + glm("f", n=1), TOOLS) == ("Hm.", "", [("f", {"n": 1})])
