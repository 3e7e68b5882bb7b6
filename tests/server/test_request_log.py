import os
import re
import sys

import pytest

from infer.backend import DeviceLost
from infer_server.request_log import RequestLog, RequestRecord

SECONDS = r"(\d+\.\d{3})s"


@pytest.fixture
def logged(capsys):
    """`logged()` gives the new lines, without their dates."""
    return lambda: [line.split(" ", 1)[1] for line in capsys.readouterr().err.splitlines()]


@pytest.fixture
def talker(serve, agent_file):
    return serve(agent_file, log_requests=True)


def wait_for(server, *routes):
    """A line comes after its response, when the request is counted. This polls the metrics, which get none."""
    server.until(lambda: all(server.metric("infer_requests_total", route=route) for route in routes))


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_gets_one_line_with_its_counts_and_timings(talker, script, logged, stream):
    script("Private answer")
    body = {"model": "x\ny", "prompt": "Private", "stream": stream, "user": f"private {stream}"}
    talker.call("/v1/completions?private", body, {"Authorization": "Bearer private"})
    talker.call("/health")
    wait_for(talker, "/v1/completions", "/health")
    (line,) = logged()
    counts = "model=tiny prompt_tokens=8 cached_tokens=0 completion_tokens=14"
    timings = f"load={SECONDS} queue={SECONDS} first_token={SECONDS} total={SECONDS}"
    load, queue, first_token, total = map(
        float, re.fullmatch(f"POST /v1/completions 200 {counts} {timings}", line).groups()
    )
    assert load <= first_token <= total and queue <= total


def test_nothing_of_a_path_reaches_the_log(talker, logged):
    talker.call("/v1/responses/a%20b")
    talker.call("/a%0APOST%20/v1/messages%20200")
    talker.call("/v1/completions", {}, {"Origin": "https://a.test"})
    wait_for(talker, "/v1/responses/{id}", "other", "/v1/completions")
    lines = [re.sub(f" total={SECONDS}$", "", line) for line in logged()]
    assert sorted(lines) == ["GET /v1/responses/{id} 404", "GET other 404", "POST /v1/completions 403"]


def test_a_stream_that_fails_says_so(talker, steps, logged):
    steps.error = DeviceLost("it is gone")
    talker.call("/v1/completions", {"prompt": "Hi", "stream": True})
    wait_for(talker, "/v1/completions")
    assert any(line.startswith("POST /v1/completions 200 stream_error=503 model=tiny") for line in logged())


def test_the_log_can_be_turned_off(serve, agent_file, logged):
    server = serve(agent_file, log_requests=False)
    server.call("/v1/models")
    wait_for(server, "/v1/models")
    assert logged() == []


def test_a_poll_is_logged_only_when_its_status_changes(logged):
    log = RequestLog()
    for status in (200, 200, 503, 503, 503, 200, 200):
        log.write("GET", "/health", status, RequestRecord())
    assert [line.split()[2] for line in logged()] == ["503", "200"]


def test_an_odd_method_or_name_cannot_forge_a_field(logged):
    RequestLog().write("PRIVATE", "/infill", 405, RequestRecord(model="a total=1s\n\x1b\u2028"))
    (line,) = logged()
    assert line.startswith(r'OTHER /infill 405 model="a total=1s\n\u001b\u2028" total=')


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot tell that a pipe is full")
def test_a_pipe_that_nobody_reads_costs_lines_and_never_stops_the_server(monkeypatch):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    with open(read_end, "rb", 0) as reader, open(write_end, "w") as writer:
        monkeypatch.setattr(sys, "stderr", writer)
        log = RequestLog()
        for _ in range(5000):
            log.write("GET", "/v1/models", 200, RequestRecord())
        written = reader.read(1 << 20).count(b"\n")
        log.write("GET", "/v1/models", 200, RequestRecord())
        assert reader.read(1 << 20).endswith(b" dropped_lines=%d\n" % (5000 - written))
