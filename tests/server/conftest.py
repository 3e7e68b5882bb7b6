"""A real uvicorn on loopback, in a thread of this process, so that tests can hold the model's steps or script it."""

import json
import signal
import threading
import time
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection

import anthropic
import openai
import pytest
import tomlkit
from huggingface_hub import constants
from prometheus_client.parser import text_string_to_metric_families

import infer
from code_models import write_code_model
from http_replies import receive
from infer.cli.choice import ModelChoice
from infer.engine.engine import Engine
from infer.engine.sampling import Sampler
from infer.plugins import Plugins
from infer_server.config import Config
from infer_server.http_server import Server, bind
from infer_server.local import LocalModels
from infer_server.on_demand import OnDemandModels
from infer_server.routing import RouteTable
from oracle_cases import MODELS
from random_models import END_OF_TURN, write_model

AGENT_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


class Served:
    def __init__(self, port, key, model):
        self.port, self.url, self.model = port, f"http://127.0.0.1:{port}", model
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        # The clients then check every answer against their own types.
        options = {"api_key": key or "none", "max_retries": 0, "timeout": 60, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)

    def send(self, path, body=None, headers=None):
        """The connection, with a request on its way. Closing it hangs up."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, data, self._headers if headers is None else headers)
        return connection

    receive = staticmethod(receive)

    def call(self, path, body=None, headers=None):
        return self.receive(self.send(path, body, headers))

    def metric(self, name, **labels):
        samples = (
            each for family in text_string_to_metric_families(self.call("/metrics").text) for each in family.samples
        )
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.005)


@contextmanager
def serving(source, settings=None, preset="exact", backend="cpu", plugins=None, **limits):
    config = Config(**{"log_requests": False} | limits)
    source = MODELS / source / "hf" if isinstance(source, str) else source
    choice = ModelChoice(Plugins(plugins), None, backend, None, preset, {"threads": 1, **(settings or {})})
    with LocalModels(choice, config) as models:
        models.add("tiny", model := infer.load(source, backend, preset=preset, **choice.settings))
        with listening(models, choice, model) as served:
            yield served


@contextmanager
def listening(models, choice, model=None):
    with bind("127.0.0.1", 0) as listener:
        server = Server(models, models.config, RouteTable(choice.plugins, models.config))
        listener.listen()
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        served = Served(listener.getsockname()[1], models.config.api_key, model)
        served.manager = models
        served.stop = lambda: server.handle_exit(signal.SIGTERM, None)
        try:
            with served.openai, served.anthropic:
                yield served
        finally:
            served.stop()
            thread.join()


@pytest.fixture
def serve_on_demand(tmp_path, monkeypatch):
    """Starts a server of some `sources`, or else of a library that has only the test's own `short_names`."""
    monkeypatch.setenv("INFER_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def start(sources=None, settings=None, backend="reference", **limits):
        first = next(iter(sources.values())) if sources else None
        choice = ModelChoice(Plugins(), first, backend, None, "exact", {"threads": 1, **(settings or {})})
        models = stack.enter_context(OnDemandModels(choice, Config(**limits), sources))
        return stack.enter_context(listening(models, choice))

    with ExitStack() as stack:
        yield start


@pytest.fixture
def short_names(tmp_path):
    """`short_names(a=path)` writes the names of that library. A dict in place of a path is a whole entry."""

    def write(**models):
        entries = {name: each if isinstance(each, dict) else {"model": str(each)} for name, each in models.items()}
        (tmp_path / "models.toml").write_text(tomlkit.dumps(entries))

    return write


@pytest.fixture
def serve():
    """Starts a server for one test: of an oracle's case or a file, with settings and limits."""
    with ExitStack() as stack:
        yield lambda *arguments, **limits: stack.enter_context(serving(*arguments, **limits))


@pytest.fixture(scope="session")
def coder(tmp_path_factory):
    """Each of its tokens is a byte, or one of Qwen's markers for fill-in-the-middle."""
    with serving(write_code_model(tmp_path_factory.mktemp("models") / "coder.gguf")) as served:
        yield served


@pytest.fixture(scope="session")
def server():
    with serving("qwen3") as served:
        yield served


@pytest.fixture(scope="session")
def agent_file(tmp_path_factory):
    """Each of its tokens is a byte, and its template knows reasoning and tools."""
    path = tmp_path_factory.mktemp("models") / "agent.gguf"
    return write_model(path, metadata={"tokenizer.chat_template": AGENT_TEMPLATE})


@pytest.fixture(scope="session")
def agent(agent_file):
    with serving(agent_file) as served:
        yield served


@pytest.fixture
def script(monkeypatch):
    """`script(text)` is what `agent` says from then on. It returns a list that the prompts are added to."""

    def say(text):
        prompts, start = [], Sampler.__init__

        def started(sampler, options, prompt):
            start(sampler, options, prompt)
            sampler.script = iter(text.encode())
            prompts.append("".join(chr(token) if token < 256 else "|" for token in prompt))

        monkeypatch.setattr(Sampler, "__init__", started)
        monkeypatch.setattr(Sampler, "pick", lambda sampler, *_: next(sampler.script, END_OF_TURN))
        return prompts

    return say


class Steps:
    """While `allowed` is a number, the models take no more steps than that. Each then raises `error`, if it is set."""

    def __init__(self):
        self.begun, self.allowed, self.error = 0, None, None

    def wait(self):
        self.begun += 1
        Served.until(lambda: self.allowed is None or self.begun <= self.allowed)
        if self.error:
            raise self.error


@pytest.fixture
def steps(monkeypatch, serve):
    steps, start = Steps(), Engine.start
    monkeypatch.setattr(Engine, "start", lambda engine, batch: steps.wait() or start(engine, batch))
    yield steps
    steps.allowed = None
