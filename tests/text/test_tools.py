import json

import pytest

from infer.errors import UsageError
from infer.text.reply import ToolCall
from infer.text.reply_parser import ReplyFormat, ReplyParser
from infer.text.reply_parts import Kind
from infer.text.scanner import Scanner
from infer.text.tools import Tools
from puppets import dialects_of

PROPERTIES = {
    "n": {"type": "integer"},
    "s": {"type": "string"},
    "l": {"type": "array", "items": {"type": "integer"}},
    "b": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "o": {"$ref": "#/$defs/O"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"O": {"type": "object"}}}
SMALL = {"type": "object", "properties": {"unit": {"type": "string", "enum": ["C", "F"]}}, "required": ["unit"]}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "Does it.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get-heat", "description": "Measures.", "parameters": SMALL}},
]
HEAT = {"type": "function", "function": {"name": "get-heat"}}
STRICT = [{"type": "function", "function": TOOLS[1]["function"] | {"strict": True}}]
HERMES, TAGS, LFM = "<tool_call>", "<tool_call><function=<parameter=", "List of tools: "
GEMMA, LLAMA = "<|tool_call>", '<|start_header_id|>"parameters":'
BODY = '{"name": "f", "arguments": {"n": 1}}'
CALL = f"<tool_call>\n{BODY}\n</tool_call>"
MARKUP = "a </parameter> b </function> c <parameter=z> </tool_call> d"
ONE = [("f", {"n": 1})]
REAL = [
    *("Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "Qwen3-Coder", "google-gemma-4-31B-it"),
    *("google-gemma-2-2b-it", "LFM2-8B-A1B", "LFM2.5-Instruct", "LFM2.5-8B-A1B"),
    *("meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.2-3B-Instruct"),
]


def tags(**values):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def history(*arguments):
    calls = [{"id": f"c{n}", "function": {"name": "f", "arguments": each}} for n, each in enumerate(arguments)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"result {call['id']}"} for call in calls]
    return [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": calls}, *results]


@pytest.mark.parametrize(
    ("signs", "output", "text", "calls"),
    [
        (HERMES, f"Wait.\n{CALL}\n{CALL}\n", "Wait.", ONE * 2),
        (HERMES, f"{CALL}\nDone. ", "Done. ", ONE),
        (HERMES, CALL.replace('"n": 1', '"s": "</tool_call>"'), "", [("f", {"s": "</tool_call>"})]),
        (HERMES, f"<tool_call>oops</tool_call>\n{CALL}", "<tool_call>oops</tool_call>", ONE),
        (HERMES, f"a \n{CALL[:-16]}", None, []),
        (HERMES, f"a \n{CALL[:-3]}", "a", ONE),
        (HERMES, f"<tool_call>{BODY}", "", ONE),
        (HERMES, f"<tool_call>{BODY}\n<tool_call>{BODY}\nDone.", "Done.", ONE * 2),
        (HERMES, f"<tool_call>\n{CALL}\n</tool_call>", "", ONE),
        (HERMES, f"<tool_call>{BODY}\n{BODY}</tool_call>", "", ONE * 2),
        (HERMES, f"<tool_call>[{BODY}, {BODY}]</tool_call>", "", ONE * 2),
        (HERMES, f"<tool_call>\n```json\n{BODY}\n```\n</tool_call>", "", ONE),
        (HERMES, f"<tool_call>{{{BODY}}}</tool_call>", "", ONE),
        (HERMES, CALL.replace("{", "{{").replace("}", "}}"), "", ONE),
        (HERMES, f"<tool_call>{BODY}}}</tool_call>", "", ONE),
        (HERMES, f"<tool_call>{BODY[:-1]}</tool_call>", "", ONE),
        (HERMES, "<tool_call>{'arguments': {'n': 1,}, 'name': 'f'}</tool_call>", "", ONE),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>', "", ONE),
        (HERMES, f'<tool_call>{{"type": "function", "function": {BODY}}}</tool_call>', "", ONE),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", {})]),
        (HERMES, '<tool_call>{"name": "f", "n": 1}</tool_call>', None, []),
        (HERMES, CALL.replace('"n": 1', r'"s": "\ud83c\udf89 \ud83c\u0041\d"'), "", [("f", {"s": "🎉 \ufffdA\\d"})]),
        (HERMES, CALL.replace("1", "[" * 200 + "]" * 200), None, []),
        (HERMES, tags(n=1), "", ONE),
        (HERMES, f"Wait. {BODY}\n</tool_call>", "Wait.", ONE),
        (HERMES, f"{BODY}\n", "", ONE),
        (HERMES, f"```json\n{BODY}\n```", "", ONE),
        (HERMES, f"<tool_call>{BODY[:-1]}", "", ONE),
        (HERMES, f"Use <tool_call> so:\n{CALL}", "Use <tool_call> so:", ONE),
        (HERMES, f'A {{" sign.{CALL}', 'A {" sign.', ONE),
        (HERMES, f'<tool_call>{{"name": "g", "arguments": {BODY}}}</tool_call>', None, []),
        (HERMES, f'<tool_call>{{"name": "g", "s": "{CALL}"}}</tool_call>', None, []),
        (HERMES, '{"name": "f", "id": 3}', None, []),
        (HERMES, f"Like so:\n```json\n{BODY}\n```", None, []),
        (HERMES, f"Send this:\n{BODY}", None, []),
        (HERMES, f"{BODY} is a call.", None, []),
        (HERMES, 'A set {1, 2}, a map {"a": {}} and {', None, []),
        (HERMES, CALL.replace('"f"', '"g"'), None, []),
        (HERMES, CALL.replace("1", "NaN"), None, []),
        (HERMES, " 1 <tool ", None, []),
        (TAGS, tags(n=0, s="02134", l="[1, 2]"), "", [("f", {"n": 0, "s": "02134", "l": [1, 2]})]),
        (TAGS, tags(s="true", b="True", o='{"a": null}'), "", [("f", {"s": "true", "b": True, "o": {"a": None}})]),
        (TAGS, tags(n="many", s=" a\n\n", x=1), "", [("f", {"n": "many", "s": " a\n\n", "x": "1"})]),
        (TAGS, tags(n=1, s="a").replace("</parameter>\n", "", 1), "", [("f", {"n": 1, "s": "a"})]),
        (TAGS, tags(s="a", x=1).replace("</parameter>\n", "", 1), None, []),
        (TAGS, tags(n=1).replace("</parameter>\n", ""), "", ONE),
        (TAGS, tags(n=1).replace("</function>\n", ""), "", ONE),
        (TAGS, tags(n=1).replace("</parameter>\n</function>\n", ""), "", ONE),
        (
            TAGS,
            tags(n=1).replace("</parameter>", "</parameter>" * 2).replace("</function>", "</function>" * 2),
            "",
            ONE,
        ),
        (TAGS, "Wait.\n\n" + tags(n=1).removeprefix("<tool_call>"), "Wait.", ONE),
        (TAGS, "Wait. <function=f><parameter=n>1</parameter></function>", "Wait.", ONE),
        (TAGS, "Write <function=f><parameter=n>1</parameter></function> for that.", None, []),
        (TAGS, tags(s=MARKUP), "", [("f", {"s": MARKUP})]),
        (TAGS, tags(s=f"a\n{tags(n=1)}\nb"), "", [("f", {"s": f"a\n{tags(n=1)}\nb"})]),
        (TAGS, tags(s="a <parameter=n> b", n=1), "", [("f", {"s": "a <parameter=n> b", "n": 1})]),
        (TAGS, tags(s="a\n</parameter>\n</function>\nb"), "", [("f", {"s": "a\n</parameter>\n</function>\nb"})]),
        (TAGS, tags(s="a", n=1).replace("</parameter>", "</parameter>,", 1), None, []),
        (TAGS, tags(n=1).replace("<function=f>", "<function=f>\n" * 2), "", ONE),
        (TAGS, "A model would write <function=f>", None, []),
        (TAGS, tags(s="", b="None"), "", [("f", {"s": "", "b": None})]),
        (TAGS, "<tool_call><function=f><parameter=s>half", None, []),
        (
            LFM,
            """<|tool_call_start|>[f(s='it's "é"\\n', l=[-1, 2.5], b=None), get-heat()]<|tool_call_end|>On it.""",
            "On it.",
            [("f", {"s": 'it\'s "é"\n', "l": [-1, 2.5], "b": None}), ("get-heat", {})],
        ),
        (LFM, "<|tool_call_start|>[f(n=exit())]<|tool_call_end|>", None, []),
        (
            GEMMA,
            '<|tool_call>call:f{b:true,o:{a b:[1]},s:<|"|>a,"}\\n<|"|>}<tool_call|>',
            "",
            [("f", {"b": True, "o": {"a b": [1]}, "s": 'a,"}\\n'})],
        ),
        (LFM, "<|tool_call_start|>[f(s='print('a')')]<|tool_call_end|>", None, []),
        (LFM, '<|tool_call_start|>[f(s="""a"b\\x41""")]<|tool_call_end|>', "", [("f", {"s": 'a"bA'})]),
        (LFM, "See [1]. [f(n=1)]<|tool_call_end|>", "See [1].", ONE),
        (GEMMA, "My call: is call:f{n:1}<tool_call|><tool_call|>", "My call: is", ONE),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {"n": 1}}', "", ONE),
        (LLAMA, '{"name": "f", "parameters": {"n": 1}}; {"name": "f", "parameters": {"n": 1}}', "", ONE * 2),
        (LLAMA, '{"name": "Ada", "age": 36}', None, []),
        (LLAMA, 'Write {"name": "f", "parameters": {}}', None, []),
    ],
)
def test_calls_are_read_wherever_the_output_is_cut_and_all_else_is_text(signs, output, text, calls):
    form = ReplyFormat.after("", dialects_of(signs), Tools.checked(TOOLS, None, True))
    for pieces in [list(output), *([output[:cut], output[cut:]] for cut in range(len(output)))]:
        parser = ReplyParser(form)
        parts = [part for piece in pieces for part in parser.push(piece)] + parser.push("", is_last=True)
        assert "".join(part.text for part in parts if part.kind is Kind.TEXT) == (output if text is None else text)
        found = [(part.name, part.text) for part in parts if part.kind is Kind.CALL]
        assert found == [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
        assert [call for call in streamed(parts) if is_json(call[1])] == found


def streamed(parts):
    calls = []
    for part in (part for part in parts if part.kind is Kind.ARGUMENTS):
        calls.append((part.name, part.text) if part.name else (calls[-1][0], calls.pop()[1] + part.text))
    return calls


def is_json(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


@pytest.mark.parametrize(
    ("signs", "start"),
    [
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {"n": 1, "s": "a\\nb'),
        (TAGS, "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\na\nb\n</par"),
        (LFM, "<|tool_call_start|>[f(n=1, s='a\\nb"),
        (GEMMA, '<|tool_call>call:f{n:1,s:<|"|>a\nb'),
        (LLAMA, '{"name": "f", "parameters": {"n": 1, "s": "a\\nb'),
    ],
)
def test_arguments_are_given_out_as_they_are_written(signs, start):
    parser = ReplyParser(ReplyFormat.after("", dialects_of(signs), Tools.checked(TOOLS, None, True)))
    assert streamed(part for letter in start for part in parser.push(letter)) == [("f", '{"n": 1, "s": "a\\nb')]


@pytest.mark.parametrize(
    ("output", "reasoning", "text", "calls"),
    [
        (f"Hm.\n{CALL}\n{CALL}\n", "Hm.", "", ONE * 2),
        (f"Try {CALL} or not.\n{CALL}", f"Try {CALL} or not.", "", ONE),
        (f"Hm.\n{CALL}\n</think>No.", f"Hm.\n{CALL}", "No.", []),
        ("Use <tool_call> here.", "Use <tool_call> here.", "", []),
    ],
)
def test_calls_in_reasoning_count_only_if_they_end_the_turn(puppet, output, reasoning, text, calls):
    reply = puppet(HERMES + "</think>").say(f"<think>{output}", tools=TOOLS)
    assert (reply.reasoning, reply.text, calls_of(reply)) == (reasoning, text, calls)


@pytest.mark.parametrize("output", [f"<think>{CALL}", BODY, "<tool_call><function=f><parameter=n>1</parameter>"])
def test_the_token_limit_is_no_end_of_the_turn(puppet, output):
    model = puppet(TAGS + "</think>")
    assert calls_of(model.say(output, tools=TOOLS)) == ONE
    assert calls_of(model.say(output, tools=TOOLS, max_tokens=len(model.tokenizer.encode(output)))) == []


@pytest.mark.parametrize("start", ['"s": "a', '"s": "a", "l": [1, {"k": ', '"n": 1, "l": [', '"l": [1, ', '"n": 1 '])
def test_a_broken_call_is_void_even_to_a_parser_of_partial_json(start):
    parser = ReplyParser(ReplyFormat.after("", dialects_of(HERMES), Tools.checked(TOOLS, None, True)))
    parts = parser.push(f'<tool_call>{{"name": "f", "arguments": {{{start}') + parser.push("?", is_last=True)
    ((_, arguments),) = streamed(parts)
    assert not is_json(arguments) and set(json.loads(arguments + "}").values()) == {None}


@pytest.mark.parametrize("piece", ["{", '{"x ', "<tool_call>\n", BODY + "\n", "<think>" + CALL, "<function=f>"])
def test_a_model_in_a_loop_is_read_in_linear_time(monkeypatch, piece):
    def steps(count):
        calls, peek = [], Scanner.peek
        with monkeypatch.context() as patch:
            patch.setattr(Scanner, "peek", lambda *arguments: calls.append(1) or peek(*arguments))
            parser = ReplyParser(
                ReplyFormat.after("", dialects_of(TAGS + "</think>"), Tools.checked(TOOLS, None, True))
            )
            parser.push(piece * count + "so", is_last=True)
        return len(calls)

    assert steps(200) < 12 * steps(20)


def test_calls_are_only_read_if_they_may_be_made(puppet):
    model = puppet(HERMES, special=False)
    reply = model.say(CALL, tools=TOOLS)
    assert (calls_of(reply), reply.text, reply.finish_reason) == (ONE, "", "tool_calls")
    assert model.say(CALL).text == model.say(CALL, tools=TOOLS, tool_choice="none").text == CALL


def test_a_stop_string_ends_text_and_not_calls(puppet):
    reply = puppet(HERMES).say(f"{CALL}Say 1{CALL}", tools=TOOLS, stop="1")
    assert (calls_of(reply), reply.text) == (ONE, "Say ")


def test_without_parallel_calls_the_reply_ends_at_the_first(puppet):
    model = puppet(HERMES)
    reply = model.say(CALL * 3, tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(reply), reply.token_ids) == (ONE, model.tokenizer.encode(CALL))


def test_gemma_ends_where_it_waits_for_results(puppet):
    reply = puppet(GEMMA).say("<|tool_call>call:f{n:1}<tool_call|><|tool_response>made up", tools=TOOLS)
    assert (calls_of(reply), reply.text, reply.finish_reason) == (ONE, "", "tool_calls")


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("signs", ["", TAGS + "</think>", LFM, GEMMA + "<|channel>", LLAMA])
def test_a_forced_call_comes_from_any_model(puppet, signs, special):
    model, allowed = puppet(signs, special=special), [("get-heat", {"unit": unit}) for unit in "CF"]
    for seed in range(4):
        options = {"favours": ["<think></think><|channel><channel|>"]}
        reply = model.babble(seed, tools=TOOLS, tool_choice=HEAT, **options)
        assert (reply.text, reply.finish_reason, len(reply.tool_calls)) == ("", "tool_calls", 1)
        more = model.babble(seed, tools=TOOLS[1:], tool_choice="required", **options)
        assert more.tool_calls and not more.text and all(call in allowed for call in calls_of(reply) + calls_of(more))


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("signs", ["", TAGS, LFM, GEMMA])
def test_strict_calls_fit_their_schema_amid_free_text(puppet, signs, special):
    model, calling = puppet(signs + "</think>", special=special), dialects_of(signs).calling
    wrong = calling.padding.join([calling.opening, '{"name": "get-heat", "arguments": {"unit": "K"}}', calling.closing])
    thought, allowed = f"Use {calling.opening}?", [("get-heat", {"unit": unit}) for unit in "CF"]
    assert model.say(" 1 <tool {", tools=STRICT) == model.say(" 1 <tool {", tools=STRICT, tool_choice="none")
    for parallel in (True, False):
        reply = model.say(f"<think>{thought}</think>Wait.{wrong}", tools=STRICT, parallel_tool_calls=parallel)
        assert (reply.reasoning, reply.text[:5], reply.finish_reason) == (thought, "Wait.", "tool_calls")
        assert calls_of(reply)[0] in allowed
    right = wrong.replace("K", "C")
    reply = model.say(f"{right} And{wrong}", tools=STRICT)
    assert len(reply.tool_calls) > 1 and all(call in allowed for call in calls_of(reply))


def test_no_token_carries_the_start_of_a_strict_call_past_the_grammar(puppet_of, smollm2):
    model = type(puppet_of("llama/hf"))(smollm2)
    (overrun,) = smollm2.encode("></")
    assert overrun not in model.say("<tool_call></", tools=STRICT, max_tokens=9).token_ids
    assert overrun in model.say("<b></", tools=STRICT).token_ids


def test_strict_is_refused_only_where_it_cannot_hold(puppet):
    odd = {"name": "f", "parameters": {"properties": {"l": {"type": "array", "contains": {}}}}}
    assert calls_of(puppet().say(CALL, tools=[*STRICT, {"type": "function", "function": odd}])) == ONE
    with pytest.raises(UsageError, match="strict tool cannot be enforced"):
        puppet().start(tools=[{"type": "function", "function": odd | {"strict": True}}])
    with pytest.raises(UsageError, match="no marker"):
        puppet(LLAMA).start(tools=STRICT)


def test_a_template_that_ignores_tools_is_told_everything_in_plain_turns(puppet):
    prompt = puppet().tokenizer.render_chat([*history('{"n": 1}', {}), {"role": "user", "content": "So?"}], tools=TOOLS)
    assert json.dumps(TOOLS[1]) in prompt and f"assistant\n{CALL}" in prompt
    assert (
        "user\n<tool_response>\nresult c0\n</tool_response>\n<tool_response>\nresult c1\n</tool_response>\nSo?"
        in prompt
    )


def test_earlier_arguments_reach_the_template_as_a_mapping(puppet):
    template = "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments.items() | list }}{% endfor %}"
    tokenizer = puppet(template=template + "{% endfor %}").tokenizer
    given_back = [{"role": "assistant", "tool_calls": (ToolCall("f", '{"n": 1}'),)}]
    assert tokenizer.render_chat(history('{"n": 1}')) == tokenizer.render_chat(given_back) == "[('n', 1)]"


@pytest.mark.parametrize(
    ("given", "taken"),
    [('{"s": "Bre', {"arguments": '{"s": "Bre'}), ("[1]", {"arguments": [1]}), (" ", {}), ("null", {})],
)
def test_earlier_arguments_that_are_no_object_are_kept(puppet, given, taken):
    tokenizer = puppet().tokenizer
    assert tokenizer.render_chat(history(given)) == tokenizer.render_chat(history(taken))


def test_the_turn_after_a_call_is_as_qwen35_was_trained(real_puppet):
    assert real_puppet("Qwen3.5-4B").tokenizer.render_chat(history('{"n": 1, "l": [2]}')) == (
        f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n{tags(n=1, l=[2])}<|im_end|>\n"
        "<|im_start|>user\n<tool_response>\nresult c0\n</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n"
    )


@pytest.mark.parametrize("name", REAL)
def test_real_templates_show_everything_and_their_own_calls_are_read(real_puppet, name):
    model = real_puppet(name)
    arguments = {"b": False, "l": [1, 2], "n": 0, "o": {"k": "v"}, "s": "02134"}
    prompt = model.tokenizer.render_chat(history(json.dumps(arguments), {"s": "second"}), tools=TOOLS)
    assert all(text in prompt for text in ("Measures.", "02134", "second", "result c0", "result c1"))

    turn = model.tokenizer.render_chat(history(arguments)[:2], add_generation_prompt=False)
    written = turn.rpartition("Hi")[2].replace("<end_of_turn>", "<|im_end|>")
    written = written.split("model" if "model" in written else "assistant", 1)[1].removeprefix("<|end_header_id|>")
    options = {"tools": TOOLS, "template_variables": {"enable_thinking": False}}
    assert calls_of(model.say(written, **options)) == [("f", arguments)]
    assert model.babble(0, tool_choice=HEAT, favours=["</think>"], **options).tool_calls[0].name == "get-heat"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS[0]}, "Give a list"),
        ({"tools": [{"name": "f"}]}, r"tools\[0\] is not a function"),
        ({"tools": [{"type": "function", "function": {}}]}, "has no name"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "array"}}}]}, "parameters"),
        ({"tools": [print]}, "not JSON"),
        ({"tools": TOOLS * 2}, "two of the tools"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice cannot be"),
        ({"tools": TOOLS[:1], "tool_choice": HEAT}, "unknown tool 'get-heat'"),
        ({"parallel_tool_calls": "no"}, "true or false"),
        ({"template_variables": [1]}, "Give a mapping"),
        *(({"template_variables": {name: 1}}, name) for name in ("messages", "add_generation_prompt", "bos_token")),
    ],
)
def test_a_malformed_request_is_refused(puppet_of, options, message):
    with pytest.raises(UsageError, match=message):
        puppet_of("llama/hf").start(**options)
