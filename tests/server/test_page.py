"""The chat page in Chromium."""

import re

import pytest

from browser import open_browser

ENTER = "\ue007"
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script> &amp; <b>é</b>"


@pytest.fixture(scope="module")
def browser():
    with open_browser("--disable-gpu") as browser:
        yield browser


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
