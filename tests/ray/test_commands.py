"""`--ray local`, and all that can go wrong before a pool is up."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from infer.cli import main
from infer_ray.environment import prepare
from oracle_cases import MODELS
from process_tree import family, is_alive, local_addresses, words

MODEL = MODELS / "qwen3/model.gguf"
LINE = '{"prompt": [1], "max_tokens": 1}'


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (signal.SIGTERM, 0),
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.thorough),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.thorough),
    ],
)
def test_a_local_cluster_keeps_to_this_machine_and_ends_with_its_command(serve, monkeypatch, capsys, stop, status):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    with serve("-m", MODEL, "--ray", "local", "--threads", 1) as client:
        assert client.call("/v1/completions", {"prompt": [1]}).status == 200
        tree = family(client.process.pid)
        commands = {pid: " ".join(words(pid, "cmdline")) for pid in tree}
        assert not [each for each in commands.values() if "dashboard.py" in each or "monitor.py" in each]
        (raylet,) = (pid for pid, each in commands.items() if "--raylet_socket_name" in each)
        off = "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_enable_metrics_collection"
        assert {"RAY_AUTH_MODE=token", *(f"{name}=0" for name in off)} <= set(words(raylet, "environ"))
        addresses = list(local_addresses(tree))
        assert len(addresses) > 5 and all(address.is_loopback for address in addresses)

        client.process.send_signal(stop)
        assert client.process.wait(60) == status
        client.until(lambda: not any(map(is_alive, tree)))
    assert capsys.readouterr().err.strip() == ""


def test_a_batch_over_replicas_of_two_backends_gives_what_one_process_does(two_cpus, command, tmp_path, capsys):
    requests = [{"prompt": [i + 1, 2, 3], "id": i} for i in range(10)]
    requests += [{"messages": [{"role": "user", "content": "Hello"}]}, {"prompt": [10**6]}, {"messages": "Hello"}]
    (file := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
    flags = [str(file), "-m", str(MODEL), "--max-tokens", "4", "--temperature", "0", "--prefix-cache", "0"]
    assert main(["batch", *flags, "--backend", "cpu", "--preset", "exact", "--threads", "1"]) == 1
    alone = capsys.readouterr()
    done = command("batch", *flags, "--ray", "local", "--replicas", "cpu=1,reference=1")
    assert (done.returncode, done.stdout, done.stderr) == (1, alone.out, alone.err)
    assert "2 of 13 requests failed" in done.stderr and done.stdout.count("token_ids") == 11


@pytest.mark.thorough
def test_a_line_that_is_nested_too_deeply_to_send_fails_alone(two_cpus, command):
    deep = [f'{{"prompt": {"[" * depth}{"]" * depth}}}' for depth in range(600, 1000, 4)]
    done = command("batch", "-m", MODEL, "--ray", "local", stdin="\n".join([*deep, LINE]))
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert ["error" in each for each in results] == [True] * len(deep) + [False] and done.returncode == 1


def test_a_model_that_cannot_load_fails_with_its_own_message(two_cpus, command, tmp_path, capsys):
    (broken := tmp_path / "broken.gguf").write_bytes(MODEL.read_bytes()[:-999])
    assert main(["-m", str(broken), "--backend", "cpu", "Hello"]) == 1
    done = command("serve", "-m", broken, "--port", 0, "--ray", "local", "--replicas", 2)
    assert (done.returncode, done.stderr) == (1, capsys.readouterr().err) and "incomplete" in done.stderr


@pytest.mark.thorough
def test_a_stages_own_error_keeps_its_class(two_cpus, command):
    done = command("batch", "-m", MODEL, "--ray", "local", "--stages", 2, "--device", "absent", stdin=LINE)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "error: unknown device 'absent'" in done.stderr


def test_a_cluster_that_is_too_small_says_what_it_has(two_cpus, command):
    done = command("batch", "-m", MODEL, "--ray", "local", "--threads", 3, stdin=LINE)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "it needs 3 CPUs, and the cluster has 2 of its 2 CPUs free" in done.stderr


@pytest.mark.parametrize("listens", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_an_address_with_no_cluster_gets_one_message(command, listens):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listens:
            ours.listen()
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        done = command("batch", "-m", MODEL, "--ray", address, stdin=LINE)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert f"Ray cluster at {address}" in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--replicas", "2"], "--replicas needs a cluster"),
        (["--stages", "2"], "--stages needs a cluster"),
        (["--ray", "local", "--stages", "0"], "--stages"),
        *((["--ray", "local", "--replicas", text], "such as cuda=2") for text in ("0", "", "cpu", "cpu=1,", "2000")),
        (["--ray", "local", "--replicas", "abacus=1"], "unknown backend 'abacus'"),
        *((["--ray", text], "HOST:PORT") for text in ("", "localhost", "localhost:port", "ray://localhost:1")),
    ],
)
def test_flags_that_make_no_sense_are_refused_before_ray_is_imported(monkeypatch, capsys, flags, words):
    assert main(["serve", "-m", str(MODEL), "--port", "0", *flags]) == 2 and words in capsys.readouterr().err
    assert "ray" not in sys.modules


@pytest.mark.parametrize("text", ["CPU=2", "[2]", '{"CPU": "2"}', '{"CPU": -1}', '{"CPU": NaN}'])
def test_resources_that_make_no_sense_get_one_message(monkeypatch, capsys, text):
    monkeypatch.setattr("os.environ", {**os.environ, "RAY_OVERRIDE_RESOURCES": text})
    assert main(["serve", "-m", str(MODEL), "--port", "0", "--ray", "local"]) == 1
    assert capsys.readouterr().err.startswith("error: RAY_OVERRIDE_RESOURCES cannot be") and "ray" not in sys.modules


def test_without_the_extra_it_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["serve", "-m", str(MODEL), "--port", "0", "--ray", "local"]) == 1
    assert "pip install 'infer-framework[ray]'" in capsys.readouterr().err


def test_discovery_imports_no_ray_and_a_batch_needs_no_server(watched):
    code = """if True:
        import sys, infer.cli, infer.plugins, infer_ray.environment
        infer.cli.main(["--help"])
        assert infer.plugins.Plugins().clusters["ray"].lack() is None and "ray" not in sys.modules
        sys.modules.update(fastapi=None, uvicorn=None, starlette=None, prometheus_client=None)
        infer_ray.environment.prepare(is_own=True)
        import infer_ray.batch, infer_ray.session
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_token_of_another_cluster_is_left_alone(monkeypatch):
    monkeypatch.setattr("os.environ", environment := {"RAY_AUTH_MODE": "disabled", "RAY_py_gcs_connect_timeout_s": "9"})
    prepare(is_own=False)
    assert environment["RAY_AUTH_MODE"] == "disabled" and "RAY_AUTH_TOKEN" not in environment
    assert (environment["RAY_py_gcs_connect_timeout_s"], environment["RAY_USAGE_STATS_ENABLED"]) == ("9", "0")


@pytest.mark.parametrize("blank", ["", " "])
def test_a_local_cluster_gets_a_token_in_place_of_a_blank_one(monkeypatch, blank):
    monkeypatch.setattr("os.environ", environment := {"RAY_AUTH_TOKEN": blank})
    prepare(is_own=True)
    assert len(environment["RAY_AUTH_TOKEN"]) == 64
