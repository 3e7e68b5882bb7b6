"""OpenAI's batch lines, whose answers must be what its own library takes them for."""

import json

import numpy as np
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

import infer
from oracle_cases import MODELS

HI = [{"role": "user", "content": "Hi"}]


def line(url="/v1/chat/completions", custom_id="a", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}}


@pytest.fixture
def batch(run, gguf):
    def batch(*lines, flags=(), model=gguf):
        text = "".join(json.dumps(each) + "\n" for each in lines)
        return run("batch", "-m", model, "--backend", "reference", *flags, stdin=text.encode())

    return batch


def body_of(result):
    answer = result.json
    assert (answer["custom_id"], answer["error"], answer["response"]["status_code"]) == ("a", None, 200)
    return answer["response"]["body"]


def test_a_chat_is_answered_with_each_choice_and_its_logprobs(batch, gguf):
    asked = line(messages=HI, max_completion_tokens=3, n=2, seed=4, temperature=1, logprobs=True, top_logprobs=2)
    answer = ChatCompletion.model_validate(body_of(batch(asked)))
    with infer.load(gguf, "reference") as model:
        expected = [model.chat(HI, max_tokens=3, seed=seed, temperature=1, logprobs=2) for seed in (4, 5)]
    assert [choice.message.content for choice in answer.choices] == [each.text for each in expected]
    first = answer.choices[0].logprobs.content[0]
    assert first.logprob == pytest.approx(expected[0].logprobs[0].logprob, abs=1e-4) and len(first.top_logprobs) == 2
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (expected[0].usage.prompt_tokens, 6)


def test_a_completion_has_sixteen_tokens_by_default_for_each_of_its_prompts(batch):
    answer = Completion.model_validate(
        body_of(batch(line("/v1/completions", prompt=["a", "b"], logit_bias={"87": 100})))
    )
    assert [choice.text for choice in answer.choices] == ["x" * 16] * 2


def test_embeddings_are_the_models(batch):
    source = MODELS / "embeddinggemma" / "model.gguf"
    answer = CreateEmbeddingResponse.model_validate(
        body_of(batch(line("/v1/embeddings", input=["a", "b c"]), model=source))
    )
    with infer.load(source, "reference") as model:
        np.testing.assert_allclose([each.embedding for each in answer.data], model.embed(["a", "b c"]), atol=1e-5)


def test_a_response_format_is_enforced(batch):
    response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": "yes"}}}
    body = body_of(batch(line(messages=HI, response_format=response_format)))
    assert json.loads(body["choices"][0]["message"]["content"]) == "yes"


@pytest.mark.parametrize("names", [{"model": "any", "max_tokens": 2}, {"max_completion_tokens": 2, "stream": False}])
def test_a_bare_body_is_answered_in_our_own_form(batch, names):
    assert batch({"messages": HI, **names}).json["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (line("/v1/responses", input="Hi"), "url cannot be"),
        (line(prompt="Hi"), 'needs "messages"'),
        (line(messages=HI, n=0), "n cannot be"),
        (line(messages=HI, audio={}), "audio"),
        (line(messages=HI) | {"max_tokens": 1}, "beside the body"),
    ],
)
def test_a_bad_line_fails_alone_in_openais_form(batch, bad, cause):
    result = batch(bad, line(custom_id="b", messages=HI, max_tokens=1))
    failed, answered = map(json.loads, result.out.splitlines())
    assert result.status == 1 and answered["error"] is None
    assert (failed["custom_id"], failed["response"]) == ("a", None) and cause in failed["error"]["message"]


def test_a_batch_resumes_and_runs_only_what_was_edited(batch, tmp_path):
    output = tmp_path / "out.jsonl"
    kept = line(messages=HI, max_tokens=1)
    batch(kept, line(custom_id="b", messages=HI, max_tokens=1), flags=["-o", output])
    before = output.read_text().splitlines()
    assert batch(kept, line(custom_id="b", messages=HI, max_tokens=2), flags=["-o", output]).status == 0
    after = output.read_text().splitlines()
    assert after[0] == before[0] and json.loads(after[1])["response"]["body"]["usage"]["completion_tokens"] == 2
