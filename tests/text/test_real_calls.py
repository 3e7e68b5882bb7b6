"""The calls of every template that llama.cpp ships, and the warning about those that no dialect knows."""

import json
import re

import pytest

from infer.errors import UsageError

PROPERTIES = {"n": {"type": "integer", "description": "N."}, "s": {"type": "string", "description": "S."}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does it.", "parameters": PARAMETERS}}]
EMPTY = {"type": "function", "function": {"name": "g", "parameters": {"type": "object", "properties": {}}}}
ARGUMENTS = {"n": 7, "s": "a<b"}
QUESTION = {"role": "user", "content": "The question"}
CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
SYSTEM = {"role": "system", "content": "Be brief."}  # Some default system prompts would fill the context.
CHAT = [QUESTION, {"role": "assistant", "tool_calls": [CALL]}]
UNKNOWN = {
    *("Apertus-8B-Instruct", "ByteDance-Seed-OSS", "Cohere2MoE", "CohereForAI-c4ai-command-r-plus-tool_use"),
    *("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "GigaChat3-10B-A1.8B", "GigaChat3.1-10B-A1.8B"),
    *("IFM-K2-Horizon", "Kimi-K3", "MiniMax-M2", "MiniMax-M3", "deepseek-ai-DeepSeek-V3.2"),
    *(
        "deepseek-ai-DeepSeek-V4",
        "deepseek-ai-DeepSeek-V4-Flash-0731",
    ),
    *("muse-glimmer", "muse-spark", "tencent-Hy3", "thinkingmachines-Inkling", "thinkingmachines-Inkling-2-Small"),
    *("upstage-Solar-Open-100B",),
}
"""None of them is published for a model of an architecture that infer loads."""
NO_CHAT = re.compile("-tts|-ASR|translategemma")


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@pytest.mark.thorough
def test_each_templates_own_call_is_read_back_or_is_said_to_be_unknown(real_puppet, llama_cpp_models, caplog):
    warned, unread = set(), {}
    for name in sorted(file.stem for file in llama_cpp_models.glob("templates/*.jinja")):
        if NO_CHAT.search(name):
            continue
        model = real_puppet(name)
        caplog.clear()
        model.tokenizer.warn_of_unknown_calls()
        if "no dialect" in caplog.text:
            warned.add(name)
            continue
        turn = model.tokenizer.render_chat(CHAT, tools=TOOLS, add_generation_prompt=False)
        turn = turn.rpartition(QUESTION["content"])[2]
        dialects = model.tokenizer.dialect(has_tools=True)
        opening = dialects.channels.start_marker if dialects.channels else dialects.calling.opening or "{"
        written = opening + turn.partition(opening)[2].removesuffix("<|call|>")
        prompt = model.tokenizer.render_chat([QUESTION], tools=TOOLS)
        closing = "</think>" if prompt.rstrip().endswith("<think>") else ""
        if calls_of(model.say(closing + written, prompt=[SYSTEM, QUESTION], tools=TOOLS)) != [("f", ARGUMENTS)]:
            unread[name] = turn
    assert not unread, str(unread)
    assert warned == UNKNOWN


@pytest.mark.parametrize(
    "signs",
    [
        *("[TOOL_CALLS]", "functools[", "<param name= <![CDATA[", "<start_function_call>"),
        *("<|start_header_id|> <function= </function>", "<\uff5ctool▁calls▁begin\uff5c>"),
    ],
)
def test_forced_and_strict_calls_work_in_each_dialect(puppet, signs):
    model = puppet(signs)
    opening = model.tokenizer.dialect().calling.opening
    assert calls_of(model.say(opening, tools=[EMPTY], tool_choice="required")) == [("g", {})]
    strict = EMPTY | {"function": EMPTY["function"] | {"strict": True}}
    reply = model.say("So." + opening, tools=[strict])
    assert (reply.text, calls_of(reply)) == ("So.", [("g", {})])


def test_a_prompt_may_end_with_the_opening_marker(puppet):
    model = puppet(">>>all")
    assert model.say("all\nYes.", start=">>>").text == "Yes."
    assert calls_of(model.say('f\n{"n": 1}', start=">>>", tools=TOOLS)) == [("f", {"n": 1})]
    assert calls_of(model.say("", start=">>>", tools=[EMPTY], tool_choice="required")) == [("g", {})]
    with pytest.raises(UsageError, match="no marker"):
        model.start(start=">>>", tools=[EMPTY | {"function": EMPTY["function"] | {"strict": True}}])


def test_unknown_calls_are_named_once_and_only_when_the_model_chooses(puppet, caplog):
    model = puppet("tool_calls <tool_call><arg_key>", template="{{ tools }}{{ messages[0].content }}")
    model.start()
    model.start(tools=TOOLS, tool_choice="required")
    model.start(tools=TOOLS, tool_choice="none")
    puppet().start(tools=TOOLS)
    assert not caplog.records
    model.start(tools=TOOLS)
    model.start(tools=TOOLS)
    (record,) = caplog.records
    assert re.search("no dialect knows how .*llama writes tool calls.*tool_choice", record.getMessage())
