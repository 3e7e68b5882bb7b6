"""Replies as each family writes them, in the forms that llama.cpp's parsers take."""

import pytest

from infer.text.testing import parse_reply
from puppets import DIALECTS

TOOLS = {"f": {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}}
ONE = [("f", {"n": 1})]
BODY = '{"name": "f", "arguments": {"n": 1}}'
MISTRAL = "[TOOL_CALLS]"
MINICPM = "<param name= <![CDATA["
FUNCTIONARY = "<|start_header_id|> <function= </function>"
HARMONY = "chat_format=llm-jp-harmony-v1"
BEGIN, END, CALL, CALL_END, SEP = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
R1_CALL = f'{CALL}function{SEP}f\n```json\n{{"n": 1}}\n```{CALL_END}'


@pytest.mark.parametrize(
    ("template", "output", "text", "calls"),
    [
        (MISTRAL, f"[TOOL_CALLS][{BODY}, {BODY}]", "", ONE * 2),
        (MISTRAL, "Wait." + '[TOOL_CALLS]f[ARGS]{"n": 1}' * 2, "Wait.", ONE * 2),
        (MISTRAL, '[TOOL_CALLS]f[CALL_ID]abc123456[ARGS]{"n": 1} Done [1].', "Done [1].", ONE),
        (MISTRAL, '[TOOL_CALLS]g[ARGS]{"s": "[TOOL_CALLS]f[ARGS]{}"}', None, []),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"n": ', None, []),
        (BEGIN, f"Wait.{BEGIN}{R1_CALL}\n{R1_CALL}{END}", "Wait.", ONE * 2),
        (BEGIN, f"Wait.{R1_CALL}", "Wait.", ONE),
        (BEGIN, f'{BEGIN}{CALL}f{SEP}{{"n": 1}}{CALL_END}{END}', "", ONE),
        (MINICPM, '<function name="f"><param name="n">1</param></function>\n' * 2, "", ONE * 2),
        (MINICPM, '<function name="f"><param name="s"><![CDATA[</param>]]></param>', "", [("f", {"s": "</param>"})]),
        (MINICPM, "#include <functional>", None, []),
        (FUNCTIONARY, "So." + '<function=f>{"n": 1}</function>' * 2, "So.", ONE * 2),
        (">>>all", '>>>all\nWait.>>>f\n{"n": 1}>>>f\n{"n": 1}', "Wait.", ONE * 2),
        (">>>all", "Try:\n>>> f\n>>>f\n1", None, []),
        ("functools[", f"Wait. functools[{BODY}, {BODY}]", "Wait.", ONE * 2),
        ("functools[", "import functools", None, []),
        ("<|start_of_role|> <|tool_call|>", f"<|tool_call|>[{BODY}, {BODY}]", "", ONE * 2),
        ("<TOOLCALL>", f"<TOOLCALL>[{BODY}]</TOOLCALL>", "", ONE),
        ('<tool_calls> "arguments"', f"<tool_calls>[{BODY}]</tool_calls>", "", ONE),
        (
            "<start_function_call>",
            '<start_function_call>call:f{n:1,s:<escape>a,"}<escape>}<end_function_call>',
            "",
            [("f", {"n": 1, "s": 'a,"}'})],
        ),
        (HARMONY, '<|channel|> commentary to=functions.f <|constrain|>  json<|message|> {"n": 1}', "", ONE),
        ("A template that ignores tools", "<tool_call><function=f><parameter=n>1</parameter></tool_call>", "", ONE),
    ],
)
def test_calls_are_read_and_all_else_is_text(template, output, text, calls):
    assert parse_reply(DIALECTS, template, output, TOOLS) == ("", output if text is None else text, calls)


@pytest.mark.parametrize("tools", [TOOLS, {}])
def test_harmonys_headers_are_not_text(tools):
    output = "<|channel|> analysis<|message|> Hm.<|end|><|start|> assistant<|channel|> final<|message|> Yes."
    assert parse_reply(DIALECTS, HARMONY, output, tools) == ("Hm.", "Yes.", [])
