import json
import socket
import subprocess
import sys

import pytest

from benchmarks.server import serving
from benchmarks.soak import soak
from infer import InferError
from infer.cli import main
from infer_server.config import Config
from infer_server.http_server import bind, run
from oracle_cases import MODELS

MODEL = MODELS / "qwen3/hf"


def test_help_and_discovery_import_nothing_of_the_extra():
    code = """if True:
        import sys, infer.cli, infer.plugins
        infer.cli.main(["--help"])
        assert infer.plugins.Plugins().routes.names
        print({"fastapi", "uvicorn"} & sys.modules.keys())
    """
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert " serve " in output and output.endswith("set()\n")


def test_without_the_extra_it_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "-m", str(MODEL)]) == 1 and "infer-framework[server]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lora", "adapter"], "Name it with -m"),
        (["--speculate", "draft.gguf"], "Name it with -m"),
        (["--name", "a"], "one name for each model"),
        (["-m", "absent.gguf", "--allow-pull"], "Leave out -m"),
        (["--keep-alive", "soon"], "such as 30s"),
        (["--admin", "--model-dir", "."], "--api-key"),
        (["--admin", "--api-key", "key"], "--model-dir"),
        (["--model-dir", "."], "--admin"),
        (["--api-key", ""], "empty"),
        (["--max-body", "much"], "such as 6GiB"),
    ],
)
def test_flags_that_make_no_sense_are_refused(monkeypatch, capsys, flags, words):
    monkeypatch.delenv("INFER_API_KEY", raising=False)
    assert main(["serve", *flags]) == 2 and words in capsys.readouterr().err


@pytest.mark.parametrize("key", ["", " \n"])
def test_an_empty_key_in_the_environment_is_refused(monkeypatch, capsys, key):
    monkeypatch.setenv("INFER_API_KEY", key)
    assert main(["serve", "-m", "absent.gguf"]) == 2 and "INFER_API_KEY is empty" in capsys.readouterr().err


def test_a_port_that_is_taken_while_the_model_loads_is_reported():
    with bind("127.0.0.1", 0) as ours, bind(*ours.getsockname()) as rival:
        rival.listen()
        with pytest.raises(InferError, match="cannot listen on 127"):
            run(None, Config(), None, ours)


def test_a_port_in_use_is_reported_before_the_model_is_opened(capsys):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        assert main(["serve", "-m", "absent.gguf", "--port", str(ours.getsockname()[1])]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_it_comes_through_a_short_soak_and_sigterm_drains_it(capsys):
    with serving("-m", MODEL, "--backend", "cpu", "--preset", "exact", "--threads", 1) as server:
        outcomes, _ = soak(server, requests=60, clients=16, stages=1)
        assert {"sound: 200", "mutated: 400", "cut short: 400", "hangs up"} <= outcomes.keys()
        assert not [outcome for outcome in outcomes if outcome.startswith("WRONG")]

        body = {"prompt": [1], "max_tokens": 500, "ignore_eos": True, "stream": True}
        with server.connect() as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            response = connection.getresponse()
            server.process.terminate()
            events = response.read()
        assert b'"model":"hf"' in events and events.endswith(b'"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
        assert server.process.wait(60) == 0
    assert capsys.readouterr().err == ""
