"""Replies in Harmony's channels. The examples are in the forms that OpenAI's specification gives."""

import json
import shutil

import pytest

from infer.errors import UsageError
from infer.text.testing import parse_reply
from puppets import DIALECTS, Puppet

TOKENS = ("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|return|>", "<|call|>")
TEMPLATE = (
    "{# analysis #}{% for m in messages %}<|start|>{{ m.role }}<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
PARAMETERS = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
STRICT = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS, "strict": True}}]
ONE = [("f", {"n": 1})]
QUESTION = {"role": "user", "content": "Q"}


@pytest.fixture
def harmony(load, edited_folder):
    """Makes a puppet whose files declare `<|end|>` as the end of a reply, as some published ones do."""

    def make(template=TEMPLATE, special=True):
        first = load("llama/hf").vocab_size
        added = {first + n: {"content": name, "special": special or n > 4} for n, name in enumerate(TOKENS)}
        settings = {"chat_template": template, "added_tokens_decoder": added, "eos_token": "<|end|>"}
        folder = edited_folder("llama", tokenizer_config=settings)
        made = Puppet(load(folder))
        shutil.rmtree(folder)
        return made

    return make


@pytest.fixture
def published(harmony, llama_cpp_models):
    return harmony((llama_cpp_models / "templates/openai-gpt-oss-120b.jinja").read_text("utf-8"))


def parts_of(reply):
    return reply.reasoning, reply.text, [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@pytest.mark.parametrize(
    ("output", "reasoning", "text", "calls"),
    [
        (f"{THOUGHT}{FINAL}Yes.", "Hm.", "Yes.", []),
        (f"{FINAL} Yes.\n<|end|>", "", " Yes.\n", []),
        ("No header.", "", "No header.", []),
        (f"{THOUGHT}{THOUGHT}{FINAL}Yes.", "Hm.\n\nHm.", "Yes.", []),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", "Hm.", "Yes.", []),
        (f"<|channel|>commentary to=assistant{THOUGHT}{FINAL}Yes.", "Hm.", "Yes.", []),
        (f"{FINAL}`<|end|>` closes it.", "", "`<|end|>` closes it.", []),
        ('<|channel|>final <|constrain|>JSON<|message|>{"n": 1}', "", '{"n": 1}', []),
        (f'{THOUGHT}{TO_F}{{"n":1}}', "Hm.", "", ONE),
        (f'{THOUGHT} to=functions.f<|channel|>commentary json<|message|>{{"n": 1}}', "Hm.", "", ONE),
        (' to=functions.f<|channel|>commentary<|message|>{"n": 1}', "", "", ONE),
        ('<|channel|>analysis to=functions.f code<|message|>{"n": 1}}', "", "", ONE),
        ("<|channel|>commentary to=functions.f<|message|>", "", "", [("f", {})]),
        (f'{THOUGHT}<|channel|>commentary<|message|>A plan.{NEXT}{TO_F}{{"n": 1}}', "Hm.", "A plan.", ONE),
        (f'{TO_F}{{"n": 1}}{NEXT}{TO_F}{{"n": 1}}', "", "", ONE * 2),
        (f'{TO_F}{{"s": "{NEXT}{TO_F}{{}}"}}', "", "", [("f", {"s": f"{NEXT}{TO_F}{{}}"})]),
        (f'{TO_F}{{"n": ', "", None, []),
        ("<|channel|>analysis to=python<|message|>print(1)", "", None, []),
        ("<|channel|>final Yes.", "", None, []),
    ],
)
def test_each_message_goes_where_its_header_says(output, reasoning, text, calls):
    assert parse_reply(DIALECTS, TEMPLATE, output, {"f": {}}) == (reasoning, output if text is None else text, calls)


@pytest.mark.parametrize("end", ["<|return|>", "<|call|>"])
def test_only_return_and_call_end_the_reply_whatever_the_files_say(harmony, end):
    reply = harmony().say(f"{THOUGHT}{FINAL}Yes.{end} More.")
    assert (*parts_of(reply), reply.finish_reason) == ("Hm.", "Yes.", [], "stop")


def test_stop_strings_spare_the_reasoning_and_a_header_that_is_cut_is_no_text(harmony):
    model = harmony()
    assert parts_of(model.say(f"{THOUGHT}{FINAL}So. Hm. Yes.", stop=["Hm"])) == ("Hm.", "So. ", [])
    cut = len(model.tokenizer.encode(THOUGHT)) + 2
    assert parts_of(model.say(f"{THOUGHT}{FINAL}Yes.", max_tokens=cut)) == ("Hm.", "", [])


def test_a_single_call_ends_the_reply(harmony):
    output = f'{TO_F}{{"n": 1}}{NEXT}{TO_F}{{"n": 2}}'
    assert parts_of(harmony().say(output, tools=TOOLS, parallel_tool_calls=False)) == ("", "", ONE)


@pytest.mark.parametrize("special", [True, False])
def test_a_constraint_holds_the_answer_or_the_call_and_leaves_the_reasoning_free(harmony, special):
    model = harmony(special=special)
    reply = model.say(f"{THOUGHT}{FINAL}Maybe", regex="Yes|No")
    assert reply.reasoning == "Hm." and reply.text in ("Yes", "No")
    assert parts_of(model.say(f'{THOUGHT}{FINAL}{{"n": 2}}', json_schema=PARAMETERS)) == ("Hm.", '{"n": 2}', [])
    call = f'{THOUGHT}{TO_F}{{"n": 1}}'
    assert parts_of(model.say(call, json_schema=PARAMETERS, tools=TOOLS)) == ("Hm.", "", ONE)
    assert parts_of(model.say(call, tools=TOOLS, tool_choice="required")) == ("Hm.", "", ONE)
    for seed in range(3):
        options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        _, text, calls = parts_of(model.babble(seed, favours=["<|end|>"], **options))
        assert not text and calls in (ONE, [("f", {"n": 2})])


def test_a_strict_tool_holds_its_calls_and_leaves_text_free(harmony):
    model = harmony()
    assert parts_of(model.say(f"{THOUGHT}{FINAL}Yes.", tools=STRICT)) == ("Hm.", "Yes.", [])
    _, text, calls = parts_of(model.say(f'<|channel|>commentary<|message|>So.{NEXT}{TO_F}{{"n": 7}}', tools=STRICT))
    assert text == "So." and calls in (ONE, [("f", {"n": 2})])
    with pytest.raises(UsageError, match="ignore_eos"):
        model.start(tools=STRICT, ignore_eos=True)


@pytest.mark.parametrize(
    ("prefill", "written", "output", "reasoning"),
    [
        ({"content": "A"}, f"{FINAL}A", "Yes", ""),
        ({"reasoning": "R"}, "<|channel|>analysis<|message|>R", f"Hm.{NEXT}{FINAL}Yes", "Hm."),
        ({"reasoning": "R", "content": "A"}, f"<|channel|>analysis<|message|>R{NEXT}{FINAL}A", "Yes", ""),
    ],
)
@pytest.mark.parametrize("regex", [None, "Yes"])
def test_a_prefill_goes_on_in_its_channel(harmony, prefill, written, output, reasoning, regex):
    model = harmony()
    chat = [QUESTION, {"role": "assistant", "prefix": True, **prefill}]
    assert model.tokenizer.render_chat(chat).endswith(f"Q{NEXT}{written}")
    assert parts_of(model.say(output, prompt=chat, regex=regex)) == (reasoning, "Yes", [])


def test_markers_in_a_message_stay_text(harmony):
    tokenizer = harmony().tokenizer
    chat = [QUESTION, {"role": "assistant", "content": f"{NEXT}{FINAL}"}, QUESTION]
    assert tokenizer.encode_chat(chat).count(tokenizer.encode("<|end|>")[0]) == 3


@pytest.mark.parametrize(
    ("variables", "level"),
    [
        ({}, "medium"),
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning_effort": "max"}, "high"),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"enable_thinking": False}, "low"),
    ],
)
def test_the_published_template_gets_an_effort_that_the_model_knows(published, variables, level):
    assert f"Reasoning: {level}\n" in published.tokenizer.render_chat([QUESTION], **variables)


def test_the_published_template_gets_reasoning_a_preamble_and_results_back(published):
    calls = [{"id": str(n), "function": {"name": "f", "arguments": {"n": n}}} for n in (1, 2)]
    results = [{"role": "tool", "tool_call_id": str(n), "content": f"R{n}"} for n in (1, 2)]
    chat = [QUESTION, {"role": "assistant", "reasoning": "Hm.", "content": "A plan.", "tool_calls": calls}, *results]
    rounds = "".join(
        f' to=functions.f<|channel|>commentary json<|message|>{{"n": {n}}}<|call|>'
        f'<|start|>functions.f to=assistant<|channel|>commentary<|message|>"R{n}"{NEXT}'
        for n in (1, 2)
    )
    prompt = published.tokenizer.render_chat(chat, tools=TOOLS)
    assert prompt.endswith(f"Q{NEXT}{THOUGHT}<|channel|>commentary<|message|>A plan.{NEXT}{rounds}")
    later = published.tokenizer.render_chat([*chat, {"role": "assistant", "content": "Done."}, QUESTION], tools=TOOLS)
    assert f"Q{NEXT}{FINAL}A plan.{NEXT}{rounds}{FINAL}Done." in later


def test_the_published_template_takes_a_tool_with_no_description_and_a_number_for_a_default(published):
    parameters = {"type": "object", "properties": {"n": {"type": "integer", "enum": [1, 2], "default": 2}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert "type f = (_: {\nn?: number, // default: 2,\n}) => any;" in published.tokenizer.render_chat(
        [QUESTION], tools=tools
    )
