"""A model that replies in Harmony's channels, through each API: a call, and then the answer to its result."""

import json

import pytest

from infer.engine.sampling import Sampler

NEXT = "<|end|><|start|>assistant"
CALL = (
    f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
    '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}<|call|>'
)
ANSWER = f"<|channel|>analysis<|message|>So.{NEXT}<|channel|>final<|message|>Yes.<|return|>"
GIVEN_BACK = (
    f"Q{NEXT}<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT} to=functions.f"
    f'<|channel|>commentary json<|message|>{{"n": 1}}<|call|><|start|>tool<|message|>R{NEXT}'
)
PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}}
QUESTION = {"role": "user", "content": "Q"}


@pytest.fixture
def harmony(serve, monkeypatch):
    """A server whose model calls a tool and then answers, and the prompts that it gets."""
    served = serve("gpt-oss", backend="reference")
    tokenizer = served.model.tokenizer
    replies, prompts, start = iter([CALL, ANSWER]), [], Sampler.__init__

    def started(sampler, options, prompt):
        start(sampler, options, prompt)
        sampler.script = iter(tokenizer.encode(next(replies)))
        prompts.append(tokenizer.decode(prompt))

    monkeypatch.setattr(Sampler, "__init__", started)
    monkeypatch.setattr(Sampler, "pick", lambda sampler, *_: next(sampler.script))
    return served, prompts


def test_chat_completions(harmony):
    served, prompts = harmony
    options = {"model": "tiny", "tools": [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]}
    (choice,) = served.openai.chat.completions.create(messages=[QUESTION], reasoning_effort="xhigh", **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", "Wait.", "f")
    assert json.loads(call.function.arguments) == {"n": 1}
    messages = [QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "R"}]
    chunks = served.openai.chat.completions.create(messages=messages, stream=True, **options)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    joined = ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning_content", "content")]
    assert joined == ["So.", "Yes."]
    assert "Reasoning: high" in prompts[0] and prompts[1].endswith(GIVEN_BACK)


def test_responses(harmony):
    served, prompts = harmony
    options = {"model": "tiny", "tools": [{"type": "function", "name": "f", "parameters": PARAMETERS, "strict": False}]}
    with served.openai.responses.stream(input=[QUESTION], reasoning={"effort": "low"}, **options) as stream:
        output = stream.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "message", "function_call"]
    result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "R"}
    assert served.openai.responses.create(input=[QUESTION, *output, result], **options).output_text == "Yes."
    assert "Reasoning: low" in prompts[0] and prompts[1].endswith(GIVEN_BACK)


def test_messages(harmony):
    served, prompts = harmony
    options = {"model": "tiny", "max_tokens": 200, "tools": [{"name": "f", "input_schema": PARAMETERS}]}
    with served.anthropic.messages.stream(messages=[QUESTION], **options) as stream:
        reply = stream.get_final_message()
    assert [block.type for block in reply.content] == ["thinking", "text", "tool_use"]
    assert (reply.stop_reason, reply.content[2].input) == ("tool_use", {"n": 1})
    result = {"type": "tool_result", "tool_use_id": reply.content[2].id, "content": "R"}
    messages = [QUESTION, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    assert served.anthropic.messages.create(messages=messages, **options).content[-1].text == "Yes."
    assert prompts[1].endswith(GIVEN_BACK)
