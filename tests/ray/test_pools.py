"""Pools on a cluster of two nodes with a CPU each. Starting one is slow, so each test is a long story."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import infer
from infer.host import core_count
from oracle_cases import MODELS
from process_tree import family, is_alive

MODEL = MODELS / "qwen3/model.gguf"
COMPLETE, CHAT, SCALE = "/v1/completions", "/v1/chat/completions", "/admin/models/scale"
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
SYSTEM = {"role": "system", "content": "Answer as a lighthouse keeper would. " * 8}


@pytest.fixture
def model():
    with infer.load(MODEL, "cpu", preset="exact", threads=1) as loaded:
        yield loaded


@pytest.fixture
def admin(tmp_path):
    """The flags of a server that may load from a folder."""
    shutil.copyfile(MODEL, tmp_path / "tiny.gguf")
    return "-m", tmp_path / "tiny.gguf", "--admin", "--api-key", "key", "--model-dir", tmp_path


def hog(client, first_token):
    """A stream that has begun, and keeps its replica full for longer than any test waits."""
    body = {"prompt": [[first_token]] * 20, "n": 100, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    response = (connection := client.send(COMPLETE, body)).getresponse()
    first_event = next(line for line in response if line.strip() and not line.startswith(b": keep-alive"))
    assert first_event.startswith(b"data: ")
    return connection, response


def queue_up(client, prompts):
    """Every other one is a stream."""
    before = sum(client.replicas("requests"))
    sent = [client.send(COMPLETE, GREEDY | {"prompt": ids, "stream": i % 2 == 0}) for i, ids in enumerate(prompts)]
    client.until(lambda: sum(client.replicas("requests")) == before + len(prompts))
    return sent


def text_of(reply):
    events = [json.loads(line[6:]) for line in reply.text.split("\n\n") if line.startswith("data: {")]
    return "".join(each["choices"][0]["text"] for each in events or [reply.json])


def pids(client):
    return [processes[0]["pid"] if processes else None for processes in client.replicas("processes")]


def test_a_pool_shares_its_load_and_outlives_replicas_and_nodes(nodes, serve, admin, model, tmp_path, capsys):
    head, other = nodes.add(), nodes.add()
    with serve(*admin, "--ray", nodes.address, "--replicas", 2, "--sequences", 4) as client:
        assert client.replicas("threads") == [1, 1]
        assert sorted(pid in family(head.pid) for pid in pids(client)) == [False, True]
        a_mixed_load_is_shared_and_chats_keep_their_prefixes(client, model)
        answers_and_errors_are_those_of_one_process(client, model)
        a_killed_replica_fails_only_what_has_been_shown(client, model)

        other.kill()
        client.until(lambda: sorted(client.replicas("state")) == ["ready", "waiting"])
        assert client.call("/health").json == {"status": "degraded"}
        assert client.metric("infer_replicas", state="waiting") == 1
        assert text_of(client.call(COMPLETE, GREEDY | {"prompt": [7]})) == model.generate([7], **GREEDY).text
        joined = nodes.add()
        client.until(lambda: client.replicas("state") == ["ready", "ready"])
        assert client.call("/health").json == {"status": "ok"} and set(pids(client)) & set(family(joined.pid))

        a_replica_drains_and_one_of_another_backend_joins(client, model)
        models_are_unloaded_and_loaded_across_the_pool(client, tmp_path)
        left = pids(client)
    assert client.process.returncode == 0
    client.until(lambda: not any(map(is_alive, left)))
    said = capsys.readouterr().err.splitlines()
    assert len(said) == 2 and all(line.startswith("warning: replica") and "is lost" in line for line in said)


def a_mixed_load_is_shared_and_chats_keep_their_prefixes(client, model):
    def converse(number):
        messages, known = [SYSTEM], 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"{number} ships, {turn} lamps. " * 6})
            reply = client.call(CHAT, GREEDY | {"messages": messages}).json
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= known
            known = reply["usage"]["prompt_tokens"] - 16  # A template may write the end of a past turn another way.
            messages.append({"role": "assistant", "content": "So it is."})
        prompt = [number + 1] * (number + 1)
        streamed = client.call(COMPLETE, GREEDY | {"prompt": prompt, "stream": True})
        assert text_of(streamed) == model.generate(prompt, **GREEDY).text

    with ThreadPoolExecutor(3) as clients:
        list(clients.map(converse, range(30)))
    served = [client.metric("infer_replica_requests_total", replica=id) for id in "12"]
    assert sum(served) == 120 and min(served) >= 0.4 * 120


def answers_and_errors_are_those_of_one_process(client, model):
    scored = client.call("/score", {"prompt": [1, 2], "continuations": [[3, 4]]}).json["data"][0]
    assert scored["logprobs"] == model.score([1, 2], [[3, 4]])[0].tolist()
    assert client.call("/tokenize", {"prompt": "a lamp"}).json["tokens"] == model.tokenizer.encode("a lamp", True)
    for path, body, call, code in (
        (COMPLETE, {"prompt": [1] * 3000}, lambda: model.generate([1] * 3000), "context_length_exceeded"),
        ("/v1/embeddings", {"input": [1]}, lambda: model.embed([[1]]), None),
    ):
        with pytest.raises(infer.InferError) as raised:
            call()
        reply = client.call(path, body)
        assert (reply.status, reply.json["error"]["code"]) == (400, code)
        assert reply.json["error"]["message"].endswith(str(raised.value))


def a_killed_replica_fails_only_what_has_been_shown(client, model):
    before, (doomed, cut) = client.replicas("requests"), hog(client, 1)
    victim = int(client.replicas("requests")[0] == before[0])
    survivor, _ = hog(client, 2)
    prompts = [[100 + i] for i in range(8)]
    waiting = queue_up(client, prompts)
    client.until(lambda: client.metric("infer_running") + client.metric("infer_waiting") > 3000)
    assert client.replicas("requests") == [count + 5 for count in before]

    os.kill(pids(client)[victim], signal.SIGKILL)
    with closing(doomed):
        assert b"was lost in mid-reply" in cut.read().rpartition(b'data: {"error"')[2]
    survivor.close()  # If its work went on, so would the wait of the rest.
    assert [text_of(client.receive(each)) for each in waiting] == [model.generate(p, **GREEDY).text for p in prompts]
    client.until(lambda: client.replicas("state") == ["ready", "ready"])
    client.until(lambda: client.metric("infer_running") + client.metric("infer_waiting") == 0)
    assert client.replicas("restarts")[victim] == client.metric("infer_replica_restarts_total") == 1


def a_replica_drains_and_one_of_another_backend_joins(client, model):
    hogs, prompts = [hog(client, token)[0] for token in (3, 4)], [[110], [111]]
    waiting, leaver = queue_up(client, prompts), pids(client)[1]
    shrinking = client.send(SCALE, {"model": "tiny", "replicas": 1})
    client.until(lambda: client.replicas("state") == ["ready", "draining"])
    served = client.replicas("requests")[0]
    for connection in hogs:
        connection.close()
    assert [text_of(client.receive(each)) for each in waiting] == [model.generate(p, **GREEDY).text for p in prompts]
    assert [(each["id"], each["requests"]) for each in client.receive(shrinking).json["replicas"]] == [(1, served)]
    client.until(lambda: not is_alive(leaver))

    refused = [{"remove": 1}, {"remove": 9}, {}, {"replicas": 0}, {"add": {"settings": {"mmproj": "../a"}}}]
    refused += [{"add": {"settings": {"contxt": 1}}}, {"add": {"backend": "abacus"}}, {"model": "a", "replicas": 1}]
    statuses = [client.call(SCALE, {"model": "tiny"} | body).status for body in refused]
    assert statuses == [409, 404, 400, 400, 403, 400, 400, 404]
    card = client.call(SCALE, {"model": "tiny", "add": {"backend": "reference", "settings": {"context": 64}}}).json
    assert card["context"] == 64 and client.replicas("backend") == ["cpu", "reference"]
    assert client.call(SCALE, {"model": "tiny", "remove": 1}).status == 200
    assert text_of(client.call(COMPLETE, GREEDY | {"prompt": [7]})) == model.generate([7], **GREEDY).text


def models_are_unloaded_and_loaded_across_the_pool(client, folder):
    (leaver,) = pids(client)
    assert client.call("/admin/models/unload", {"model": "tiny"}).status == 200
    client.until(lambda: not is_alive(leaver))
    shutil.copyfile(MODELS / "qwen3-embedding/model.gguf", folder / "vectors.gguf")
    assert len(client.call("/admin/models/load", {"model": "vectors.gguf"}).json["replicas"]) == 2
    with infer.load(folder / "vectors.gguf", "cpu", preset="exact", threads=1) as model:
        found = client.call("/v1/embeddings", {"input": [1, 2]}).json["data"][0]["embedding"]
        assert found == model.embed([[1, 2]])[0].tolist()


def test_stages_give_the_unsplit_answers_and_a_lost_one_fails_health_until_it_is_back(nodes, serve):
    source, prompts = MODELS / "qwen35/model.gguf", [[number + 1] * 30 * number + [1] for number in range(6)]
    with infer.load(source, "cpu", preset="exact", threads=1) as whole:
        texts = [whole.generate(prompt, **GREEDY).text for prompt in prompts]
        logprobs = whole.score(prompts[3], [prompts[1]])[0].tolist()
    head, other = nodes.add(), nodes.add()
    with serve("-m", source, "--ray", nodes.address, "--stages", 2) as client:
        stages = [process["pid"] for process in client.replicas("processes")[0]]
        assert len(stages) == 2 and all(set(stages) & set(family(node.pid)) for node in (head, other))
        assert [text_of(client.receive(each)) for each in queue_up(client, prompts)] == texts
        scored = client.call("/score", {"prompt": prompts[3], "continuations": [prompts[1]]})
        assert scored.json["data"][0]["logprobs"] == logprobs

        os.kill(stages[0], signal.SIGKILL)
        client.until(lambda: client.call("/health").status == 503)
        assert "stage 1 is lost" in client.replicas("error")[0]
        waiting = client.send(COMPLETE, GREEDY | {"prompt": prompts[2]})
        client.until(lambda: client.call("/health").status == 200)
        assert text_of(client.receive(waiting)) == texts[2] and not any(map(is_alive, stages))


@pytest.mark.thorough
def test_a_stage_that_is_lost_under_load_fails_health_though_another_replica_serves(watched, serve, model, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 4}')
    with serve("-m", MODEL, "--ray", "local", "--replicas", 2, "--stages", 2, "--sequences", 2) as client:
        doomed, cut = hog(client, 1)
        os.kill(pids(client)[client.replicas("requests").index(1)], signal.SIGKILL)
        with closing(doomed):
            assert b"was lost in mid-reply" in cut.read()
        assert client.call("/health").status == 503
        assert text_of(client.call(COMPLETE, GREEDY | {"prompt": [7]})) == model.generate([7], **GREEDY).text
        client.until(lambda: client.call("/health").json == {"status": "ok"})


@pytest.mark.thorough
def test_a_stage_that_is_stuck_is_replaced_and_its_request_is_answered(two_cpus, serve, model):
    with serve("-m", MODEL, "--ray", "local", "--stages", 2) as client:
        os.kill(stuck := pids(client)[0], signal.SIGSTOP)
        assert text_of(client.call(COMPLETE, GREEDY | {"prompt": [7]})) == model.generate([7], **GREEDY).text
        assert client.replicas("error") == ["stage 1 is lost: it has not answered for 60 s"]
        client.until(lambda: not is_alive(stuck))


@pytest.mark.thorough
def test_a_replica_that_cannot_load_again_is_given_up_until_the_pool_is_resized(two_cpus, serve, admin, tmp_path):
    with serve(*admin, "--ray", "local") as client:
        reply = client.call(SCALE, {"model": "tiny", "replicas": 3})
        assert "after 1 of 2 new replicas, there is no room" in reply.json["error"]["message"]
        assert client.replicas("state") == ["ready"]

        assert client.call(SCALE, {"model": "tiny", "replicas": 2}).status == 200
        (tmp_path / "tiny.gguf").rename(tmp_path / "away")
        (first, second), (one, other) = pids(client), client.replicas("id")
        os.kill(second, signal.SIGKILL)
        client.until(lambda: client.replicas("state") == ["ready", "failed"])
        assert [client.call(SCALE, {"model": "tiny", "remove": id}).status for id in (one, other)] == [409, 200]

        os.kill(first, signal.SIGKILL)
        reply = client.call(COMPLETE, {"prompt": [1]})
        assert reply.status == client.call("/health").status == 503 and "tiny.gguf" in reply.json["error"]["message"]
        assert client.replicas("state") == ["failed"]

        (tmp_path / "away").rename(tmp_path / "tiny.gguf")
        assert client.call(SCALE, {"model": "tiny", "replicas": 1}).status == client.call("/health").status == 200
        assert client.replicas("state") == ["ready"]


@pytest.mark.thorough
def test_requests_that_outlast_the_drain_are_told_why(two_cpus, serve):
    with serve("-m", MODEL, "--ray", "local", "--drain-timeout", 1, "--sequences", 1) as client:
        (connection, response), (waiting,) = hog(client, 1), queue_up(client, [[2]])
        client.process.terminate()
        with closing(connection):
            assert b'data: {"error"' in response.read() and "it is closed" in client.receive(waiting).text
        assert client.process.wait(60) == 0


@pytest.mark.thorough
def test_only_a_backend_that_uses_a_gpu_is_given_one(nodes, serve, command):
    """The GPU is only counted: `auto` finds none, and takes the CPU."""
    plain, with_gpu = nodes.add(cpus=2), nodes.add(cpus=1, gpus=1)
    with serve("-m", MODEL, "--ray", nodes.address, "--replicas", "cpu=1,auto=1") as client:
        on_gpu, on_cpus = pids(client)
        assert on_gpu in family(with_gpu.pid) and on_cpus in family(plain.pid)
        assert client.replicas("threads") == [1, min(2, core_count())]
    flags = "-m", MODEL, "--ray", nodes.address, "--layer-split", "vulkan,vulkan,cpu"
    refusal = command("batch", *flags, stdin='{"prompt": [1]}').stderr
    assert "it needs 1 CPU and 2 GPUs" in refusal and "1 of its 1 GPUs free" in refusal
