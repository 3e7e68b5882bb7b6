import json
from datetime import date

import pytest

from infer.errors import InferError, PromptTooLong
from infer.text.vocabulary import Vocabulary

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def with_template(load, edited_folder):
    return lambda template: load(edited_folder("llama", tokenizer_config={"chat_template": template}))


def test_a_real_template_renders_with_its_default_system_message(smollm2):
    assert smollm2.render_chat(HELLO) == (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("  {% if true %}\nyes\n  {% endif %}\n", "yes\n"),
        ("{% for n in [1, 2, 3] %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "1"),
        ("{{ {'b': '<é>', 'a': none} | tojson }}", '{"b": "<é>", "a": null}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "Hello"),
        ("{{ bos_token }} {{ eos_token }}", "<|begin_of_text|> <|eot_id|>"),
        ("{{ strftime_now('%Y') }}", str(date.today().year)),
        ("{{ tools is none }} {{ add_generation_prompt }} {{ enable_thinking }}", "True True False"),
    ],
)
def test_templates_have_the_dialect_of_transformers(with_template, template, expected):
    assert with_template(template).render_chat(HELLO, enable_thinking=False) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% if %}", "is broken.*--raw"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses these messages: Roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        (None, "no chat template.*--raw"),
        (7, "no usable default chat template"),
    ],
)
def test_a_bad_template_fails_chats_and_nothing_else(with_template, template, message):
    tokenizer = with_template(template)
    assert tokenizer.has_chat_template == (template is not None)
    assert tokenizer.decode(tokenizer.end_ids) == "<|eot_id|>"
    with pytest.raises(InferError, match=message):
        tokenizer.encode_chat(HELLO)


def test_tools_choose_among_named_templates(with_template):
    tokenizer = with_template([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}])
    assert (tokenizer.render_chat(HELLO), tokenizer.render_chat(HELLO, tools=[{}])) == ("plain", "tools")


def test_templates_are_found_in_their_own_files(load, edited_folder):
    folder = edited_folder("llama", tokenizer_config={"chat_template": None}, chat_template={"chat_template": "json"})
    assert load(folder).render_chat(HELLO) == "json"
    (folder / "chat_template.jinja").write_text("\ufeffjinja", encoding="utf-8")
    assert load(folder).render_chat(HELLO) == "jinja"


@pytest.mark.parametrize("name", ["chat_template.json", "chat_template.jinja"])
def test_a_template_file_that_cannot_be_read_leaves_the_tokenizer(load, edited_folder, caplog, name):
    folder = edited_folder("llama", tokenizer_config={"chat_template": None})
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1")
    assert load(folder).encode("Hello") == load("llama/hf").encode("Hello")
    assert f"{name} is a Git LFS pointer" in caplog.text


def test_messages_reach_the_template_in_one_shape(with_template):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief"}]},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None},
        {"role": "ipython", "content": "4"},
    ]
    assert json.loads(with_template("{% set own = 'ipython' %}{{ messages | tojson }}").render_chat(messages)) == [
        {"role": "system", "content": "Be brief"},
        {"role": "assistant", "content": ""},
        {"role": "ipython", "content": "4"},
    ]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hello", "list of one or more messages"),
        ([], "list of one or more messages"),
        (HELLO[0], "list of one or more messages"),
        ([*HELLO, "Hi"], r"messages\[1\] has no role"),
        ([{"role": "usr", "content": "Hi"}], "unknown role 'usr'. Did you mean 'user'"),
        ([{"role": "user"}], "has no content"),
        ([{"role": "user", "content": 7}], "content of type int"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], r"content\[0\] is not a text part"),
        ([{"role": "assistant", "tool_calls": "f()"}], "tool_calls is not a list"),
        ([{"role": "assistant", "tool_calls": [{"id": "1"}]}], r"tool_calls\[0\] names no function"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {1}}]}], "are not JSON"),
        ([{"role": "assistant", "reasoning_content": ["a"]}], "reasoning of type list"),
    ],
)
def test_malformed_messages_are_named(load, messages, message):
    with pytest.raises(InferError, match=message):
        load("llama/hf").render_chat(messages)


def test_a_lone_surrogate_is_a_replacement_character_wherever_it_is(with_template):
    tokenizer = with_template("{{ messages | tojson }}")

    def rendered(half):
        call = {"name": "f", "arguments": json.dumps({"s": half})}
        return tokenizer.encode_chat([{"role": "assistant", "content": half, "reasoning": half, "tool_calls": [call]}])

    assert rendered("a\ud83c") == rendered("a\udf89") == rendered("a\ufffd")


@pytest.mark.parametrize(
    ("asked", "given"), [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(with_template, asked, given):
    refusal = "{% if reasoning_effort not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('no') }}{% endif %}"
    tokenizer = with_template(refusal + "{{ reasoning_effort }}")
    assert tokenizer.render_chat(HELLO, reasoning_effort=asked) == given
    with pytest.raises(InferError, match="refuses"):
        tokenizer.render_chat(HELLO, reasoning_effort="heroic")


@pytest.mark.parametrize("as_chat", [True, False])
def test_a_prompt_far_past_the_context_is_refused_without_being_encoded(puppet, monkeypatch, as_chat):
    model = puppet()
    sizes = []
    encode = Vocabulary.encode
    monkeypatch.setattr(Vocabulary, "encode", lambda self, text, **more: sizes.append(len(text)) or encode(self, text))
    text = "ebb flow " * 1_000_000
    with pytest.raises(PromptTooLong, match=r"has about \d+ tokens, and the context holds 4096") as refusal:
        model.start([{"role": "user", "content": text}] if as_chat else text)
    assert sum(sizes) < len(text) / 100
    assert refusal.value.tokens == pytest.approx(1000 * len(model.tokenizer.encode("ebb flow " * 1000)), rel=0.02)
