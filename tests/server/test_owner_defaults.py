"""What a model's owner chooses also holds where a route would have a default of its own."""

import pytest

COMPLETE = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def test_a_completion_has_the_owners_limit_before_openais(serve_on_demand, short_names, agent_file):
    short_names(plain=agent_file, short={"model": str(agent_file), "max_tokens": 3})
    server = serve_on_demand()
    for name, limit, expected in (("plain", None, 16), ("short", None, 3), ("short", 5, 5), ("short", 0, 0)):
        reply = server.call(COMPLETE, {"model": name, "prompt": "x", "max_tokens": limit, "ignore_eos": True})
        assert reply.json["usage"]["completion_tokens"] == expected


@pytest.mark.parametrize(
    ("path", "prompt"), [(COMPLETE, {"prompt": "x"}), ("/v1/chat/completions", {"messages": HELLO})]
)
def test_choices_differ_under_the_owners_seed(serve_on_demand, short_names, agent_file, path, prompt):
    def texts(**more):
        choices = server.call(path, {**prompt, "max_tokens": 4, "ignore_eos": True, **more}).json["choices"]
        return [str(each | {"index": 0}) for each in choices]

    short_names(seeded={"model": str(agent_file), "seed": 7, "temperature": 2.0})
    server = serve_on_demand()
    first, second = texts(n=2)
    assert first != second and [first, second] == texts(seed=7) + texts(seed=8)


def test_the_limit_on_logprobs_never_raises_the_owners_limit(serve_on_demand, short_names, agent_file, script):
    short_names(short={"model": str(agent_file), "max_tokens": 3})
    server = serve_on_demand(max_logprobs=10)
    script("A long answer, of over ten tokens")
    body = {"messages": HELLO, "logprobs": True, "stream": False}
    assert server.call("/v1/chat/completions", body).json["usage"]["completion_tokens"] == 3
    assert server.call("/api/chat", body).json["eval_count"] == 3
