import json
import re
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, Field

import infer
from infer.errors import InferError, UsageError
from infer.text.reply_parser import ReplyFormat

QWEN, GEMMA = r"</think>\n\n", "<|channel>"
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
OBJECT = {"type": "object"}


class Owner(BaseModel, extra="forbid"):
    name: str = Field(max_length=4)


class Pet(BaseModel, extra="forbid"):
    kind: Literal["cat", "é 狗"]
    age: int = Field(ge=0, le=30)
    owner: Owner | None


@pytest.mark.parametrize("source", ["llama/hf", "llama/model.gguf", "gemma3/hf", "gemma3/model.gguf", "mixtral/hf"])
def test_any_model_keeps_to_a_schema_or_a_regex(puppet_of, source):
    model = puppet_of(source)
    for seed, schema in enumerate([Pet, Pet.model_json_schema(), json.dumps(Pet.model_json_schema())]):
        reply = model.babble(seed, json_schema=schema)
        assert Pet.model_validate_json(reply.text) and reply.finish_reason == "stop"
        for regex in (r" a/\d{2}\n(é|b c)", "^x?$", ""):
            assert re.fullmatch(regex, model.babble(seed, prompt=" " if seed else "Hi", regex=regex).text)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("signs", "start", "thought", "reasoning"),
    [
        (QWEN, "<think>\n", "Hm {.\n</think>\n\n", "Hm {."),
        (QWEN, "", "<think>\nHm {.\n</think>\n\n", "Hm {."),
        (QWEN, "", "", ""),
        (QWEN, "<think>\n\n</think>\n\n", "", ""),
        (GEMMA, "", "<|channel>thought\nHm.\n<channel|>", "Hm."),
    ],
)
def test_the_answer_is_constrained_and_the_reasoning_is_free(puppet, signs, start, thought, reasoning, special):
    model = puppet(signs, special=special)
    reply = model.say(thought + "\nSure", start=start, regex=r"\n ?ye[sa]\n")
    assert reply.reasoning == reasoning and re.fullmatch(r"\n ?ye[sa]\n", reply.text)
    reply = model.say(thought + '"Sure', start=start, json_schema={"enum": ["</think>"]})
    assert (reply.reasoning, reply.text) == (reasoning, '"</think>"')


@pytest.mark.parametrize("special", [True, False])
def test_a_reply_cannot_end_inside_its_reasoning(puppet, special):
    model = puppet(QWEN, special=special)
    spelled = [id for letter in "<think>a" for id in model.tokenizer.encode(letter)]
    for output in ("<think>a", spelled):
        reply = model.say(output, regex="(?s).+", max_tokens=20)
        assert reply.finish_reason == "length" or reply.text


@pytest.mark.parametrize(("extra", "text"), [("ignore", '{"a": 1}'), ("allow", '{"a": 1, "b": 2}')])
def test_a_class_gets_only_its_fields_unless_it_keeps_more(puppet_of, extra, text):
    class Count(BaseModel, extra=extra):
        a: Literal[1]

    assert puppet_of("llama/hf").say('{"a": 1, "b": 2}', json_schema=Count).text == text


def test_white_space_cannot_go_on_for_ever(puppet_of):
    model = puppet_of("llama/hf")
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 2, "x-guidance": {"whitespace_flexible": True}}
    reply = model.say(model.tokenizer.encode(" ") * 100, json_schema=schema)
    assert reply.finish_reason == "stop" and json.loads(reply.text) in ([], [1], [1, 1])


def test_with_tools_and_a_schema_the_reply_is_a_call_or_an_answer(puppet):
    model = puppet(special=False)
    assert model.say(CALL, tools=TOOLS, json_schema=OBJECT).finish_reason == "tool_calls"
    answer = json.dumps({"a": CALL})
    reply = model.say(answer, tools=TOOLS, json_schema={"const": {"a": CALL}})
    assert (reply.text, reply.tool_calls) == (answer, ())
    assert model.say(answer, tools=TOOLS, json_schema=OBJECT, tool_choice="required").finish_reason == "tool_calls"


def test_a_stop_string_does_not_cut_json(puppet):
    assert puppet().say('{"a": 1}', json_schema=OBJECT, stop=[":", "}"]).text == '{"a": 1}'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": [1]}, "JSON object"),
        ({"json_schema": {"type": "array", "contains": {}, "x-guidance": {"lenient": True}}}, "contains"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"regex": "("}, "regex cannot be enforced: unclosed group"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no text"),
        ({"regex": "a", "json_schema": {}}, "cannot both"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "ab", "stop": "b"}, "stop"),
        ({"regex": "a", "tools": TOOLS, "tool_choice": "required"}, "cannot both"),
        ({"regex": "a", "tools": TOOLS}, "could not be told"),
    ],
)
@pytest.mark.parametrize("signs", ["", QWEN])
def test_what_cannot_be_enforced_is_refused_at_once(puppet, signs, options, message):
    with pytest.raises(UsageError, match=message):
        puppet(signs).start(**options)


def test_a_matcher_that_fails_later_fails_the_reply(puppet_of):
    tokenizer = puppet_of("llama/hf").tokenizer
    matcher = tokenizer.masks().matcher(ReplyFormat(), None, "a", tokenizer.vocab_size, "regex")
    for step in (lambda: matcher.accept(tokenizer.encode("b")[0]), matcher.allowed):
        with pytest.raises(InferError, match="regex could not be enforced to the end"):
            step()


@pytest.mark.parametrize("speculate", ["off", "ngram"])
def test_constraints_hold_through_the_engine(speculate):
    file = Path(__file__).parents[1] / "oracle" / "models" / "llama" / "model.gguf"
    with infer.load(file, "reference", speculate=speculate) as model:
        replies = model.generate_batch(["ab ab ab", [{"role": "user", "content": "Hi"}]], regex="(ab ){6}[xy]")
    assert all(re.fullmatch("(ab ){6}[xy]", reply.text) for reply in replies)
