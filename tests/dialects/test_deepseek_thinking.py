"""DeepSeek-V3.1's switch for reasoning."""

import pytest

import infer
from oracle_cases import edited_folder

# A template that opens its reply as the published one does.
V3_1 = "{# <\uff5ctool▁calls▁begin\uff5c> #}{{ messages[0].content }}{{ '<think>' if thinking else '</think>' }}"


@pytest.mark.parametrize(
    ("variables", "opening"),
    [
        ({}, "</think>"),
        ({"enable_thinking": True}, "<think>"),
        ({"enable_thinking": False}, "</think>"),
        ({"enable_thinking": False, "thinking": True}, "<think>"),
    ],
)
def test_the_usual_switch_turns_reasoning_on(tmp_path, variables, opening):
    (edited_folder("deepseek-v3", tmp_path) / "chat_template.jinja").write_text(V3_1, "utf-8")
    text = infer.load_tokenizer(tmp_path).render_chat([{"role": "user", "content": "Go."}], **variables)
    assert text == f"Go.{opening}"
