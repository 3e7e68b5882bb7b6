"""Ray runs only in other processes, so that it changes nothing in this one."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.nodes import cluster
from benchmarks.processes import INFER
from benchmarks.server import serving
from devices import missing
from http_replies import receive

FLAGS = ("--backend", "cpu", "--preset", "exact")


@pytest.fixture(autouse=True)
def installed():
    if not find_spec("ray"):
        missing("ray is not installed. It may have no build for this Python")


class Client:
    def __init__(self, server):
        self.process, self._port = server.process, server.port

    def send(self, path, body=None):
        """The connection, with a request on its way. Closing it hangs up."""
        connection = HTTPConnection("127.0.0.1", self._port, timeout=120)
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body), {"x-api-key": "key"})
        return connection

    receive = staticmethod(receive)

    def call(self, path, body=None):
        return self.receive(self.send(path, body))

    def replicas(self, field=None):
        found = self.call("/v1/models").json["data"][0]["replicas"]
        return [replica[field] for replica in found] if field else found

    def metric(self, name, **labels):
        samples = (each for kind in text_string_to_metric_families(self.call("/metrics").text) for each in kind.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)


@pytest.fixture
def watched(monkeypatch, tmp_path):
    """The processes that a test starts cannot leave loopback from Python, and it fails if they try."""
    (strays := tmp_path / "strays").touch()
    monkeypatch.setenv("INFER_TEST_STRAYS", str(strays))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("watch")), prepend=os.pathsep)
    yield
    assert strays.read_text() == ""


@pytest.fixture
def nodes(watched, monkeypatch):
    """An empty cluster, which is quick to notice a dead node."""
    for name, value in {"initial_delay_ms": 0, "period_ms": 200, "timeout_ms": 60_000}.items():
        monkeypatch.setenv(f"RAY_health_check_{name}", str(value))
    with cluster() as empty:
        yield empty


@pytest.fixture
def two_cpus(watched, monkeypatch):
    """For `--ray local`, on any machine."""
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2}')


@pytest.fixture
def serve(watched):
    @contextmanager
    def served(*flags):
        with serving(*FLAGS, "--max-queue", 10_000, "--no-log-requests", *flags) as server:
            yield Client(server)

    return served


@pytest.fixture
def command(watched):
    def run(name, *flags, stdin=""):
        words = [INFER, name, *FLAGS, *map(str, flags)]
        return subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=300)

    return run
