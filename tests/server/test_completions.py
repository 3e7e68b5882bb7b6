import numpy as np
import pytest

from oracle_cases import description, expected, log_softmax

WANT, TEXT = expected("qwen3"), description("qwen3")["prompt"]
IDS = WANT["input_ids"].tolist()
LOGPROBS = log_softmax(WANT["logits"])
OF_IDS = LOGPROBS[np.arange(len(IDS) - 1), IDS[1:]]

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for this whole API.


def complete(server, **options):
    """As OpenAI's own server does, ours puts null where the client's types have no room for it."""
    return server.call("/v1/completions", options).json


@pytest.mark.parametrize("prompt", [TEXT, IDS, [TEXT], [IDS]], ids=["text", "ids", "texts", "lists of ids"])
def test_a_prompt_is_continued_as_transformers_does(server, prompt):
    (choice,) = server.openai.completions.create(model="tiny", prompt=prompt).choices
    assert (choice.text, choice.finish_reason) == (server.model.tokenizer.decode(WANT["greedy_ids"], True), "length")


def test_the_request_of_lm_eval_gives_the_oracles_log_likelihoods(server):
    """The body is that of its `local-completions`, and the slices are those that it takes."""
    prompts, context = [IDS, IDS[:9]], 4
    reply = complete(
        server, model="org/repo", prompt=prompts, temperature=0, max_tokens=1, logprobs=1, seed=1234, echo=True
    )
    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    for ids, choice in zip(prompts, reply["choices"], strict=True):
        found, rows = choice["logprobs"], slice(context - 1, len(ids) - 1)
        np.testing.assert_allclose(found["token_logprobs"][context:-1], OF_IDS[rows], atol=1e-3)
        best = [max(top.values()) for top in found["top_logprobs"][context:-1]]
        np.testing.assert_allclose(best, LOGPROBS[rows].max(axis=1), atol=1e-3)
        is_greedy = np.equal(best, found["token_logprobs"][context:-1])
        assert is_greedy.tolist() == (LOGPROBS[rows].argmax(axis=1) == ids[context:]).tolist()


def test_lm_eval_still_has_a_last_entry_to_drop_when_the_reply_ends_at_once(agent, script):
    script("")
    found = complete(agent, prompt=[1, 2, 3], max_tokens=1, logprobs=1, echo=True)["choices"][0]["logprobs"]
    assert len(found["token_logprobs"]) == 4 and found["tokens"][-1] == "<|end|>"
    chunks = agent.openai.completions.create(model="tiny", prompt=[1], logprobs=1, stream=True)
    assert [chunk.choices[0].logprobs.tokens for chunk in chunks] == [["<|end|>"]]


def test_an_echo_of_no_new_tokens_scores_the_prompt(server):
    reply = complete(server, prompt="one two three", max_tokens=0, echo=True, logprobs=0)
    ((choice,), usage) = reply["choices"], reply["usage"]
    found = choice["logprobs"]
    assert choice["text"] == "".join(found["tokens"]) == "one two three" and usage["completion_tokens"] == 0
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    assert found["text_offset"] == [len("".join(found["tokens"][:n])) for n in range(usage["prompt_tokens"])]


def test_a_streamed_batch_adds_up_to_the_whole(server):
    options = {"prompt": ["one", "two"], "n": 2, "echo": True, "logprobs": 2, "seed": 1, "temperature": 1}
    texts, tokens = [""] * 4, [[] for _ in range(4)]
    client = server.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    for chunk in client.completions.create(model="tiny", stream=True, **options):
        (choice,) = chunk.choices
        texts[choice.index] += choice.text
        tokens[choice.index] += choice.logprobs.tokens
    whole = complete(server, **options)["choices"]
    assert texts == [each["text"] for each in whole] and tokens == [each["logprobs"]["tokens"] for each in whole]
    assert [text[:3] for text in texts] == ["one", "one", "two", "two"]


def test_scores_are_the_oracles_in_float32(server):
    data = server.call("/score", {"prompt": IDS[:5], "continuations": [IDS[5:], *["a"] * 20, ""]}).json["data"]
    assert len(data) == 22 and data[0]["token_ids"] == IDS[5:] and data[-1]["logprobs"] == []
    np.testing.assert_allclose(data[0]["logprobs"], OF_IDS[4:], atol=1e-3)
    assert np.float32(data[0]["logprobs"]).tolist() == data[0]["logprobs"]
    assert data[0]["total"] == pytest.approx(OF_IDS[4:].sum(), abs=1e-2)


def test_text_and_messages_are_tokenized(server, agent):
    assert server.call("/tokenize", {"prompt": TEXT}).json["tokens"] == IDS
    reply = agent.call("/tokenize", {"messages": [{"role": "user", "content": "a"}]}).json
    assert reply["tokens"] == [256, *b"user: a", 258, *b"assistant: "] and reply["count"] == 20


def test_embeddings_are_the_oracles(serve):
    server, want = serve("qwen3-embedding"), expected("qwen3-embedding")
    texts = [description("qwen3-embedding")["prompt"]] * 17
    for options in ({}, {"encoding_format": "float"}):  # The client's default is base64.
        client = server.openai.with_options(_extra_kwargs={"_strict_response_validation": bool(options)})
        reply = client.embeddings.create(model="tiny", input=texts, **options)
        np.testing.assert_allclose([each.embedding for each in reply.data], [want["embedding"]] * 17, atol=1e-4)
        assert reply.usage.prompt_tokens == 17 * len(want["input_ids"])

    short = server.call("/v1/embeddings", {"input": want["short_input_ids"].tolist(), "dimensions": 8}).json
    first = want["short_embedding"][:8]
    np.testing.assert_allclose(short["data"][0]["embedding"], first / np.linalg.norm(first), atol=1e-4)
    for path, body in (("embeddings", {"input": "a", "dimensions": 9999}), ("completions", {"prompt": "a"})):
        assert server.call(f"/v1/{path}", body).status == 400


@pytest.mark.parametrize(
    ("case", "marker"), [("qwen3", "<|im_end|>"), ("llama", "<|eot_id|>"), ("gemma3", "<end_of_turn>")]
)
def test_echoed_offsets_point_into_the_text(serve, case, marker):
    prompt = f"Grass?{marker}is green{marker}"
    request = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 1, "ignore_eos": True}
    columns = serve(case).call("/v1/completions", request).json["choices"][0]["logprobs"]
    places = list(zip(columns["tokens"], columns["text_offset"], strict=True))
    assert [offset for token, offset in places[:-1] if token == marker] == [6, len(prompt) - len(marker)]
    assert all(prompt[offset:].lstrip().startswith(token.strip()) for token, offset in places[1:-1])
    assert (places[0][1], places[-1][1]) == (0, len(prompt))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}),
    ],
)
def test_processor_options_reach_the_model(server, monkeypatch, path, body):
    given = []
    stream = server.model.stream

    def record(prompt, processor_options, **options):
        given.append(processor_options)
        return stream(prompt, **options)

    monkeypatch.setattr(server.model, "stream", record)
    assert server.call(path, body | {"processor_options": {"dry": {"base": 1.5}}}).status == 200
    assert given == [{"dry": {"base": 1.5}}]
