import openai
import pytest

from infer_server.response_store import ResponseStore, StoredResponse, Turn

TOOLS = [{"type": "function", "name": "add", "parameters": {"type": "object"}}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def respond(client, stream=False, **options):
    answer = client.responses.create(model="tiny", stream=stream, **options)
    return list(answer)[-1].response if stream else answer


def assert_cannot_continue(client, id, **options):
    with pytest.raises(openai.BadRequestError, match=f"Previous response with id '{id}' not found") as caught:
        respond(client, input="More", previous_response_id=id, **options)
    assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")


@pytest.mark.parametrize("stream", [False, True])
def test_a_chain_has_every_item_and_only_the_last_instructions(agent, script, stream):
    prompts = script(f"<think>Hm.</think>Adding.{CALL}")
    first = respond(agent.openai, stream, instructions="Old.", input="Add", tools=TOOLS)
    script("Three.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "3"}
    second = respond(agent.openai, stream, input=[result], previous_response_id=first.id, tools=TOOLS)
    prompts = script("")
    third = respond(agent.openai, stream, instructions="New.", input="So?", previous_response_id=second.id)
    conversation = f"user: Add|assistant: <think>Hm.</think>Adding.{CALL}|tool: 3|assistant: Three.|user: So?|"
    assert prompts[-1] == f"|system: New.|{conversation}assistant: "
    assert (first.previous_response_id, third.previous_response_id, third.store) == (None, second.id, True)
    assert agent.openai.responses.retrieve(second.id) == second

    respond(agent.openai, input="Well?", previous_response_id=third.id)
    assert prompts[-1] == f"|{conversation}assistant: |user: Well?|assistant: "


def test_a_deleted_response_is_gone_and_those_after_it_go_on(agent, script):
    prompts = script("Yes.")
    first = respond(agent.openai, input="A")
    second = respond(agent.openai, input="B", previous_response_id=first.id)
    agent.openai.responses.delete(first.id)
    assert_cannot_continue(agent.openai, first.id)
    for call in (agent.openai.responses.retrieve, agent.openai.responses.delete):
        with pytest.raises(openai.NotFoundError, match=f"Response with id '{first.id}' not found"):
            call(first.id)
    respond(agent.openai, input="C", previous_response_id=second.id)
    assert prompts[-1] == "|user: A|assistant: Yes.|user: B|assistant: Yes.|user: C|assistant: "


def test_nothing_is_kept_without_store(agent, script):
    script("Yes.")
    reply = respond(agent.openai, input="A", store=False)
    assert reply.store is False
    assert_cannot_continue(agent.openai, reply.id, stream=True)


def test_a_response_is_private_to_its_key_and_scope(agent, script):
    script("Yes.")
    reply = respond(agent.openai, input="A", user="ann")
    stranger = agent.openai.with_options(api_key="another")
    assert_cannot_continue(stranger, reply.id, user="ann")
    assert_cannot_continue(agent.openai, reply.id, user="bob")
    for call in (stranger.responses.retrieve, stranger.responses.delete):
        with pytest.raises(openai.NotFoundError):
            call(reply.id)
    for client, user in ((stranger, "ann"), (agent.openai, "bob")):
        with pytest.raises(openai.BadRequestError, match="Item with id"):
            respond(client, input=[{"type": "item_reference", "id": reply.output[0].id}], user=user)
    assert respond(agent.openai, input="B", previous_response_id=reply.id, user="ann").status == "completed"


def test_a_reference_stands_for_a_stored_item(agent, script):
    prompts = script("Yes.")
    reference = {"type": "item_reference", "id": respond(agent.openai, input="A").output[0].id}
    respond(agent.openai, input=[{"role": "user", "content": "B"}, reference, {"role": "user", "content": "C"}])
    assert prompts[-1] == "|user: B|assistant: Yes.|user: C|assistant: "


def test_added_tools_are_carried_over_and_a_broken_call_is_only_text(agent, script):
    added = {"type": "additional_tools", "role": "developer", "tools": TOOLS}
    prompts = script(CALL[:-16])
    first = respond(agent.openai, stream=True, input=[added, {"role": "user", "content": "A"}])
    assert (first.output[0].type, first.output[0].status) == ("function_call", "incomplete")
    respond(agent.openai, input="B", previous_response_id=first.id)
    assert '"name": "add", "parameters"' in prompts[-1]
    assert prompts[-1].endswith(f"|user: A|assistant: {CALL[:-16]}|user: B|assistant: ")


def test_the_least_recently_used_response_makes_room(serve, agent_file, script):
    script("Yes.")
    client = serve(agent_file, response_store=25_000).openai
    padding = {"metadata": {"note": "x" * 7000}}
    first = respond(client, input="A", **padding)
    second = respond(client, input="B", **padding)
    client.responses.retrieve(first.id)
    respond(client, input="C", **padding)
    assert_cannot_continue(client, second.id)
    assert respond(client, input="D", metadata={"note": "x" * 25_000}).store is False
    assert client.responses.retrieve(first.id) == first


def stored(number, previous):
    return StoredResponse(str(number), "key", "", bytes(100), [f"item {number}"], Turn(bytes(1000), previous))


def test_a_chain_takes_linear_memory_and_gives_it_all_back():
    store = ResponseStore(limit=2**30)
    turn = None
    for number in range(3000):
        response = stored(number, turn)
        assert store.add(response)
        turn = response.turn
    assert 3000 * 1100 < store.nbytes < 3000 * 3000
    for number in range(2999):
        store.delete(str(number), "key")
    assert store.nbytes > 3000 * 1000 and len(store.get("2999", "key").turn.conversation()) == 3000
    store.delete("2999", "key")
    assert store.nbytes == 0 and store.with_item("item 2999", "key") is None

    assert store.add(stored(3000, turn))  # Its request was running while the chain was deleted.
    assert store.nbytes > 3001 * 1000
