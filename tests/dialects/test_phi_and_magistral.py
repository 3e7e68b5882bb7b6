"""Phi-4-mini's tools and calls, and Magistral's reasoning."""

import json

import pytest

import infer
from infer.text.testing import parse_reply
from oracle_cases import edited_folder
from puppets import DIALECTS

# A template that takes its tools as Phi-4-mini's does.
PHI = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if 'tools' in message %}<|tool|>{{ message['tools'] }}<|/tool|>{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
BODY = '{"name": "f", "arguments": {"n": 1}}'
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}


@pytest.mark.parametrize(
    ("output", "text", "count"),
    [
        (f"<|tool_call|>[{BODY}, {BODY}]<|/tool_call|>", "", 2),
        (f"Wait.<|tool_call|>{BODY}<|/tool_call|>", "Wait.", 1),
        (f"[{BODY}]", "", 1),
        ("[1, 2]", "[1, 2]", 0),
    ],
)
def test_phis_calls_are_read(output, text, count):
    assert parse_reply(DIALECTS, PHI, output, {"f": FUNCTION["parameters"]}) == ("", text, [("f", {"n": 1})] * count)


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_phis_tools_go_into_the_system_message_as_its_model_card_shows(tmp_path, system):
    (edited_folder("phi3", tmp_path) / "chat_template.jinja").write_text(PHI)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
    messages = [
        *([{"role": "system", "content": system}] if system else []),
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "7"},
    ]
    text = infer.load_tokenizer(tmp_path).render_chat(messages, tools=[{"type": "function", "function": FUNCTION}])
    assert text == (
        f"<|system|>{system or 'You are a helpful assistant with some tools.'}"
        f"<|tool|>{json.dumps([FUNCTION])}<|/tool|><|end|><|user|>Go.<|end|>"
        f"<|assistant|><|tool_call|>[{BODY}]<|/tool_call|><|end|><|tool|>7<|end|><|assistant|>"
    )


def test_magistrals_reasoning_is_apart_from_its_answer():
    assert parse_reply(DIALECTS, "[THINK] [/THINK] [TOOL_CALLS]", "[THINK]Hm.[/THINK]Yes.", {}) == ("Hm.", "Yes.", [])
