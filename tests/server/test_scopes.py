import pytest

SECRET = "My PIN is 739105, please keep it safe."
CHAT = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1}
REQUESTS = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": SECRET, "max_tokens": 1},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 1},
    "/v1/messages": CHAT,
}


def cached(server, path, owner, headers=None):
    usage = server.call(path, REQUESTS[path] | owner, headers).json["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_a_prefix_is_shared_only_among_requests_of_one_owner(server, path, field):
    alice, bob = ({field: f"{name} {path} {field}"} for name in ("alice", "bob"))
    cached(server, path, {})
    assert [bool(cached(server, path, owner)) for owner in (alice, bob, alice, {})] == [False, False, True, True]


def test_anthropics_user_is_an_owner(server):
    owners = [{"metadata": {"user_id": name}} for name in "aba"]
    assert [bool(cached(server, "/v1/messages", owner)) for owner in owners] == [False, False, True]


def test_a_value_counts_only_in_its_own_field(server):
    owners = [{"user": "x"}, {"prompt_cache_key": "x"}, {"safety_identifier": "x"}]
    assert [bool(cached(server, "/v1/completions", owner)) for owner in owners] == [False, False, True]


def test_keys_are_kept_apart_even_by_a_server_that_takes_any(server):
    keys = [{"Authorization": "Bearer a"}, {"Authorization": "Bearer b"}, {"x-api-key": "a"}]
    assert [bool(cached(server, "/v1/completions", {}, key)) for key in keys] == [False, False, True]


def test_scoring_leaves_its_prefix_to_its_owner(server):
    server.call("/score", {"prompt": SECRET, "continuations": ["a"], "user": "carol"})
    assert [bool(cached(server, "/v1/completions", {"user": name})) for name in ("dave", "carol")] == [False, True]
