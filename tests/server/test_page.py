"""The chat page in Chromium, driven through WebDriver's own protocol."""

import json
import os
import re
import shutil
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import pytest

from devices import missing

ENTER = "\ue007"
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script> &amp; <b>é</b>"
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--disable-dev-shm-usage", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, port, options):
        self._port, self._session = port, "/session"
        capabilities = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "WARNING"}}
        self._session += "/" + self.call("", capabilities={"alwaysMatch": capabilities})["sessionId"]

    def call(self, path, method="POST", **body):
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=120)) as connection:
            connection.request(method, self._session + path, json.dumps(body))
            response = connection.getresponse()
            value = json.load(response)["value"]
        assert response.status == 200, value
        return value

    def act(self, selector, action, **body):
        (element,) = self.call("/element", using="css selector", value=selector).values()
        self.call(f"/element/{element}/{action}", **body)

    def evaluate(self, expression):
        return self.call("/execute/sync", script=f"return {expression}", args=[])

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(each => each.textContent)")


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        missing("chromium and chromedriver are not both on the PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses to start then.
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    with subprocess.Popen([driver, "--port=0"], stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            port = next(
                found[1] for line in process.stdout if (found := re.search(r"successfully on port (\d+)", line))
            )
            browser = Browser(int(port), {"binary": chromium, "args": FLAGS + ["--no-sandbox"] * is_root})
            yield browser
            browser.call("", "DELETE")
        finally:
            process.terminate()


def say(browser, server, text, turns):
    browser.act("#prompt", "value", text=text + ENTER)
    server.until(lambda: len(browser.texts(".assistant")) == turns and browser.texts("#stop[hidden]"))


def test_a_chat_stays_text_and_needs_nothing_from_outside(browser, agent, script):
    prompts = script(f"<think>{MARKUP}</think>{MARKUP}")
    browser.call("/url", url=agent.url)
    agent.until(lambda: browser.texts("option") == ["tiny"])
    say(browser, agent, MARKUP, 1)
    assert browser.texts(".user, .thought, .text") == [MARKUP] * 3
    assert browser.texts("#log :is(img, script, b)") == [] and browser.evaluate("document.title") == "infer"

    say(browser, agent, "More", 2)
    assert re.fullmatch(r"\|user: <img.*\|assistant: <img.*\|user: More\|assistant: ", prompts[-1])
    browser.act("#clear", "click")
    say(browser, agent, "Anew", 1)
    assert prompts[-1] == "|user: Anew|assistant: "

    fetched = browser.evaluate("performance.getEntriesByType('resource').map(each => each.name)")
    assert all(name.startswith(agent.url) for name in fetched)
    assert browser.call("/se/log", type="browser") == []


def test_it_asks_for_the_key_shows_errors_and_can_stop(browser, serve, steps, agent_file):
    server = serve(agent_file, {"context": 64}, api_key="secret")
    browser.call("/url", url=server.url)
    server.until(lambda: "API key" in browser.texts("#error")[0])
    browser.act("#key", "value", text="secret" + ENTER)
    server.until(lambda: browser.texts("option") == ["tiny"])

    browser.act("#prompt", "value", text="a" * 64 + ENTER)
    server.until(lambda: "the context holds 64" in browser.texts("#error")[0])
    assert browser.texts("article") == [] and browser.evaluate("document.getElementById('prompt').value") == "a" * 64

    steps.allowed = 0
    browser.act("#prompt", "clear")
    browser.act("#prompt", "value", text="Hello" + ENTER)
    server.until(lambda: steps.begun)
    browser.act("#stop", "click")
    server.until(lambda: server.metric("infer_requests_total", status="499"))
