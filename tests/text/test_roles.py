import itertools

import pytest

from infer.errors import InferError

TURN = "[{{ m.role }}:{{ m.content }}]"
REFUSE = "{{ raise_exception('no') }}"
ONE_SYSTEM = f"{{% if m.role == 'system' and not loop.first %}}{REFUSE}{{% endif %}}{TURN}"
DROPS_LATE_SYSTEM = f"{{% if m.role != 'system' or loop.first %}}{TURN}{{% endif %}}"
ALTERNATES = f"{{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}}{REFUSE}{{% endif %}}{TURN}"
ONLY_THE_LAST = f"{{% if loop.last %}}{TURN}{{% endif %}}"
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": PARAMETERS}}]


def conversation(letters):
    """`c` is an assistant's turn with text and a call."""
    messages = []
    for index, letter in enumerate(letters):
        messages.append({"role": ROLES[letter], "content": f"{letter}{index}"})
        if letter == "c":
            messages[-1]["tool_calls"] = [{"id": "call_1", "name": "f", "arguments": {"x": f"x{index}"}}]
        if letter == "t":
            messages[-1]["tool_call_id"] = "call_1"
    return messages


def lost(tokenizer, letters, **variables):
    prompt = tokenizer.render_chat(conversation(letters), **variables)
    texts = [f"{letter}{n}" for n, letter in enumerate(letters)] + [f"x{n}" for n, c in enumerate(letters) if c == "c"]
    return [text for text in texts if text not in prompt]


@pytest.fixture
def with_turn(puppet):
    return lambda turn: puppet(template=f"{{% for m in messages %}}{turn}{{% endfor %}}").tokenizer


@pytest.mark.parametrize(
    ("turn", "letters", "prompt"),
    [
        (TURN, "ssuus", "[system:s0][system:s1][user:u2][user:u3][system:s4]"),
        (ONE_SYSTEM, "sduus", "[system:s0\n\nd1][user:u2][user:u3][user:s4]"),
        (DROPS_LATE_SYSTEM, "usau", "[user:u0][user:s1][assistant:a2][user:u3]"),
        (ALTERNATES, "suaau", "[user:s0\n\nu1][assistant:a2\n\na3][user:u4]"),
        (ALTERNATES, "au", "[user:][assistant:a0][user:u1]"),
        (ONLY_THE_LAST, "uau", "[user:User: u0\n\nAssistant: a1\n\nUser: u2]"),
    ],
)
def test_a_conversation_is_changed_no_more_than_its_template_needs(with_turn, turn, letters, prompt):
    assert with_turn(turn).render_chat(conversation(letters)) == prompt


@pytest.mark.parametrize("turn", [ONE_SYSTEM, DROPS_LATE_SYSTEM, ALTERNATES, ONLY_THE_LAST])
def test_no_order_of_roles_loses_a_text(with_turn, turn):
    tokenizer = with_turn(turn)
    for letters in itertools.product("suact", repeat=3):
        assert not lost(tokenizer, letters), letters


def test_gemma4_is_asked_for_a_reply_after_a_turn_with_text_and_results(real_puppet):
    prompt = real_puppet("google-gemma-4-31B-it").tokenizer.render_chat(conversation("uct"), enable_thinking=True)
    assert prompt.endswith("<turn|>\n<|turn>model\n")


@pytest.mark.thorough
def test_no_real_template_loses_a_text(puppet, llama_cpp_models):
    orders = ["s", "a", "t", "sduus", "usctsu", "sauu", "uaat", "ucu", "ucttu", "uctcta", "sucuts"]
    tried = 0
    for file in sorted((llama_cpp_models / "templates").glob("*.jinja")):
        tokenizer = puppet(template=file.read_text("utf-8")).tokenizer
        for variables in ({}, {"tools": TOOLS}):
            try:
                tokenizer.render_chat(conversation("u"), **variables)
            except InferError:  # It needs variables of its own.
                continue
            tried += 1
            for letters in orders:
                assert not lost(tokenizer, letters, **variables), (file.name, letters, bool(variables))
    assert tried > 100
