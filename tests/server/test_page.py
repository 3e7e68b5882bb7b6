"""The chat page in Chromium. The tests share one browser, and the model says what they tell it to."""

import base64
import hashlib
import json
from pathlib import Path

import pytest
from PIL import Image
from starlette.responses import HTMLResponse

from browser import open_browser
from chat_page import ENTER, ESCAPE, SHIFT_ENTER, ChatPage
from infer import InferError
from infer_server.guard import Guard
from infer_server.local import LocalModels
from infer_server.routes.chat import ChatBody

SAMPLE = Path(__file__).parents[1] / "compatibility/samples/chat-page-1.json"
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script> <b>é</b>"
MARKDOWN = """# Title

A **bold** `word` in main.py, [a link](https://example.invalid/a), [no link](javascript:alert(1)) and [none](/health).

![cat](http://example.invalid/cat.png)

1. one

2. two
   - deep

| a | b |
|---|--:|
| 1 | 2 |

```python
if a < b:

    print("&amp;")
```
"""


@pytest.fixture(scope="module")
def browser():
    with open_browser("--disable-gpu", "--window-size=1100,800") as browser:
        yield browser


@pytest.fixture
def blank(browser, agent):
    """A tab that has stored nothing for `agent`."""
    page = ChatPage(browser)
    page.forget(agent)
    return page


@pytest.fixture
def page(blank, agent):
    blank.open(agent.url)
    return blank


@pytest.fixture
def bodies(monkeypatch):
    """The chat requests that the server has been sent."""
    seen = []
    parse = ChatBody.parse
    monkeypatch.setattr(ChatBody, "parse", lambda given: seen.append(given) or parse(given))
    return seen


def test_markdown_is_shown_html_stays_text_and_nothing_comes_from_outside(page, agent, script):
    script(f"<think>{MARKUP}</think>{MARKUP}\n\n{MARKDOWN}")
    page.browser.call("/se/log", type="browser")
    page.say(MARKUP)
    assert page.texts(".user .text, .thought, .markdown > :first-child") == [MARKUP] * 3
    assert page.texts("#log :is(img, script, b)") == []
    shown = page.texts(".markdown :is(h1, strong, p > code, ol ul li, td.right, figcaption span)")
    assert shown == ["Title", "bold", "word", "deep", "2", "python"]
    links = page.evaluate("[...document.querySelectorAll('#log a')].map(link => link.href)")
    assert links == ["https://example.invalid/a", "http://example.invalid/cat.png"]

    page.devtools("Browser.grantPermissions", origin=agent.url, permissions=["clipboardReadWrite"])
    page.act("copyCode")
    assert page.evaluate("navigator.clipboard.readText()") == 'if a < b:\n\n    print("&amp;")'

    fetched = page.evaluate("performance.getEntriesByType('resource').map(each => each.name)")
    assert all(name.startswith(agent.url) for name in fetched)
    assert page.browser.call("/se/log", type="browser") == []


def test_reasoning_is_shown_as_it_comes_and_escape_stops_with_the_focus_kept(page, agent, script, steps):
    script("<think>Let me see, at length.</think>Never said.")
    hung_up = agent.metric("infer_requests_total", status="499")
    steps.allowed = len("<think>Let me")
    page.send("Hello")
    page.expect("details[open] .thought", "Let m")
    assert page.focused() == "prompt"
    page.press(ESCAPE)
    page.expect(".note", ["Stopped."])
    assert page.focused() == "prompt"
    agent.until(lambda: agent.metric("infer_requests_total", status="499") > hung_up)

    page.act("retry")
    page.type(ENTER, "#stop")
    page.expect(".note", ["Stopped."])
    assert page.focused() == "prompt"


def test_a_double_click_on_send_gives_one_answer(page, script, steps):
    prompts = script("Hi.")
    steps.allowed = 0
    page.paste("Hello")
    send = page.evaluate("document.getElementById('send')")
    click = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
    moves = [{"type": "pointerMove", "origin": send, "x": 0, "y": 0}, *click, {"type": "pause", "duration": 80}, *click]
    page.browser.call("/actions", actions=[{"type": "pointer", "id": "mouse", "actions": moves}])
    steps.allowed = None
    page.wait_for_answer()
    assert (page.messages(), page.texts(".note"), len(prompts)) == (["Hello", "Hi."], [], 1)


def test_a_reload_keeps_the_chat_its_settings_the_draft_and_half_an_answer(page, script, steps, bodies):
    prompts = script("One two three")
    page.click("#show-settings")
    page.type("Be brief.", "[name=system]")
    page.type("0.5" + ENTER, "[name=temperature]")
    page.click("#prompt")
    steps.allowed = len("One two")
    page.send("Count")
    page.expect(".markdown", "One tw")
    page.type("a" + SHIFT_ENTER + "b")
    page.reload()
    steps.allowed = None
    question, half = page.messages()
    assert (question, half[:6], page.value()) == ("Count", "One tw", "a\nb")
    page.expect(".note", "Unfinished")

    script("!")
    page.act("continue")
    page.expect(".markdown", [half + "!"])
    page.wait_for_answer()
    assert prompts[-1] == f"|system: Be brief.|user: Count|assistant: {half}" and page.texts(".note") == []
    assert bodies[-1].keys() == {"model", "messages", "temperature", "stream", "stream_options"}
    assert bodies[-1]["temperature"] == 0.5


def test_retries_edits_and_new_chats_keep_what_was_there(page, script):
    script("First")
    page.say("Hello")
    prompts = script("Second")
    page.act("retry")
    page.expect(".version", ["2 of 2"])
    page.act("edit", ":first-child")
    page.say(" again")
    assert page.messages() == ["Hello again", "Second"]
    page.act("previous", ":first-child")
    page.act("previous")
    assert (page.messages(), page.focused()) == (["Hello", "First"], "previous")

    page.click("#new-chat")
    page.expect("article", [])
    page.say("Anew")
    assert prompts == [f"|user: {text}|assistant: " for text in ("Hello", "Hello again", "Anew")]
    assert page.texts("#chats a") == ["Anew", "Hello"]
    page.click("#chats li:last-child a")
    page.expect("article .text", ["Hello", "First"])

    page.click("#chats li:last-child button")
    page.browser.call("/alert/accept")
    page.expect("#chats a", ["Anew"])
    assert {each["text"] for each in page.stored()["tables"]["messages"]["records"]} == {"Anew", "Second"}


def test_the_key_the_list_of_models_and_a_server_that_has_stopped(blank, serve, agent_file, script):
    page = blank
    server = serve(agent_file, api_key="sécret", model_dirs=(agent_file.parent,))
    page.open(server.url)
    page.expect("#server-problem", "needs its API key")
    page.say("wrong")
    page.expect("#server-problem", "key is wrong")
    page.say("sécret")
    page.expect("#model option", ["tiny"])
    page.reload()
    assert page.texts("#server-problem") == [""] and page.evaluate("localStorage.length") == 0

    loaded = server.call("/admin/models/load", {"model": agent_file.name}, {"x-api-key": "sécret".encode()})
    assert loaded.status == 200
    page.click("#model")
    page.until(lambda: sorted(page.texts("#model option")), ["agent", "tiny"].__eq__)
    page.click("option[value=agent]")
    page.click("#prompt")
    script("Hi.")
    page.say("Hello")
    page.expect(".about", "agent")

    server.stop()
    page.until(lambda: page.evaluate("fetch('health').then(() => false, () => true)"))
    page.say("Still there?")
    page.expect(".note", ["Failed. The server cannot be reached. Check that it is running."])
    assert page.messages() == ["Hello", "Hi.", "Still there?", ""]


def test_a_proxys_502_and_an_answer_that_breaks_off_are_marked(page, script, steps, monkeypatch):
    script("One two three")
    with monkeypatch.context() as patch:
        bad_gateway = HTMLResponse("<html><h1>502 Bad Gateway</h1></html>", 502)
        patch.setattr(Guard, "__call__", lambda _, *arguments: bad_gateway(*arguments))
        page.say("Count")
        page.expect(".note.failed", "with 502 Bad Gateway. Check that the server is running.")

    monkeypatch.setattr("infer_server.request.KEEP_ALIVE_S", 0.02)
    steps.allowed = len("One two")
    page.act("retry")
    page.expect(".markdown", "One tw")
    steps.error = InferError("it broke.")
    steps.allowed = None
    page.expect(".note.failed", "it broke.")
    assert page.messages()[1].startswith("One tw") and page.texts(".version") == []


def test_a_full_context_is_said_and_the_chat_goes_on_without_its_oldest_messages(blank, serve, agent_file, script):
    page = blank
    page.open(serve(agent_file, {"context": 64}).url)
    script("Hi.")
    page.say("a" * 10)
    script("b" * 20)
    page.say("More")
    page.expect(".note", "the context is full")
    cut = page.messages()[-1]

    prompts = script("c")
    page.act("continue")
    page.expect(".note", ["The chat is too long for the model, so it did not see the first 2 messages."])
    page.say("End")
    assert prompts[0].startswith("|user: More|assistant: ") and prompts[0].endswith(cut)
    assert prompts[1] == f"|user: More|assistant: {cut}c|user: End|assistant: "

    page.say("d" * 64)
    page.expect(".note.failed", "too long for the model, even without")
    page.say("Short")
    assert (prompts[-1], page.messages()[-1]) == ("|user: Short|assistant: ", "c")


def test_enter_starts_a_line_on_a_phone(page, script):
    script(f"`{'wide' * 20}`")
    page.devtools("Emulation.setDeviceMetricsOverride", width=360, height=700, deviceScaleFactor=1, mobile=True)
    page.devtools("Emulation.setTouchEmulationEnabled", enabled=True)
    try:
        page.type("a" + ENTER + "b")
        assert (page.value(), page.messages()) == ("a\nb", [])
        page.click("#send")
        page.expect("article .text", ["a\nb", "wide" * 20])
        assert page.evaluate("[document.body, transcript].map(each => each.scrollWidth)") == [360, 360]
    finally:
        page.devtools("Emulation.setTouchEmulationEnabled", enabled=False)
        page.devtools("Emulation.clearDeviceMetricsOverride")


@pytest.mark.thorough
def test_images_are_kept_and_sent_and_a_large_one_is_scaled_down(page, bodies, tmp_path):
    paths = [tmp_path / name for name in ("small.png", "notes.png", "large.png")]
    Image.new("RGB", (8, 8), "red").save(paths[0])
    paths[1].write_text("This is no image.")
    Image.new("1", (8192, 2048)).save(paths[2])
    page.type("\n".join(map(str, paths)), "#files")
    page.expect("#image-problem", "notes.png is not an image")
    page.reload()
    page.say("What are these?")
    small, large, text = bodies[0]["messages"][0]["content"]
    assert small["image_url"]["url"] == "data:image/png;base64," + base64.b64encode(paths[0].read_bytes()).decode()
    assert large["image_url"]["url"].startswith("data:image/jpeg") and text["text"] == "What are these?"
    assert page.evaluate("[...document.querySelectorAll('.user img')].map(each => each.naturalWidth)") == [8, 4096]


@pytest.mark.thorough
def test_two_tabs_add_to_one_chat_and_neither_overwrites_the_other(page, script):
    script("Yes")
    page.say("One")
    first = page.browser.call("/window", "GET")
    address = page.evaluate("location.href")
    page.browser.call("/window", handle=page.browser.call("/window/new", type="tab")["handle"])
    try:
        page.open(address)
        page.say("Two")
        page.click("#new-chat")
        page.expect("article", [])
        page.paste("Later")
        page.expect("#chats a", "Draft: Later")
    finally:
        page.browser.call("/window", "DELETE")
        page.browser.call("/window", handle=first)
    page.expect("article .text", ["One", "Yes", "Two", "Yes"])
    page.say("Three")
    page.reload()
    assert (page.messages()[::2], page.texts("#chats a")) == (["One", "Two", "Three"], ["One", "Draft: Later"])


def test_chats_that_the_first_version_stored_still_open(blank, agent):
    page = blank
    page.store(json.loads(SAMPLE.read_text(encoding="utf-8")))
    page.open(agent.url)
    page.click("#chats a")
    page.expect("article .text", ["What is this?", "A red square.", "And now?", "It is st"])
    assert page.texts(".thought:not(:empty), .version, .note") == ["It is red.", "2 of 2", "Stopped."]
    assert page.evaluate("document.querySelector('.user img').naturalWidth") == 8
    page.click("#show-settings")
    assert [page.value(each) for each in ("#prompt", "[name=system]", "[name=top_k]")] == ["A draft", "Be brief.", "5"]


@pytest.mark.thorough
def test_a_growing_text_is_parsed_in_linear_time_and_shown_as_if_it_had_come_whole(page):
    script = """
        const { MarkdownView } = await import("./page/markdown.js");
        const { ParserCore } = (await import("./page/vendor/markdown-it.esm.min.mjs")).default;
        const process = ParserCore.prototype.process;
        let parsed = 0;
        ParserCore.prototype.process = function (state) { parsed += state.src.length; process.call(this, state); };
        return given[0].map(([text, step]) => {
          const [grown, whole] = [new MarkdownView(), new MarkdownView()];
          whole.show(text);
          parsed = 0;
          for (let end = step; end < text.length + step; end += step) grown.grow(text.slice(0, end));
          return [parsed / text.length, grown.element.textContent === whole.element.textContent,
                  grown.element.isEqualNode(whole.element)];
        });
    """
    texts = [(MARKDOWN * 2, 1), (MARKDOWN.replace("\n", "\r\n") * 20, 23), ("```\n" + "code\n" * 20_000, 50)]
    short, long, one_block = page.run(script, texts)
    assert short[2] and long[2] and one_block[1]
    # Parsing all of it each time would read every character about 110 and 1,000 times.
    assert long[0] < 10 and one_block[0] < 60


@pytest.mark.thorough
def test_the_first_answer_of_a_model_says_that_it_waits_for_the_load(page, script, steps, monkeypatch):
    script("Hi.")
    steps.allowed = 0
    with monkeypatch.context() as patch:
        patch.setattr(LocalModels, "statuses", lambda _: [])
        page.reload()
    page.send("Hello")
    page.expect(".note", ["Loading tiny…"])
    steps.allowed = None
    page.expect("article .text, .note", ["Hello", "Hi."])


@pytest.mark.thorough
def test_thinking_can_be_turned_off(page, script):
    prompts = script("Hi.")
    page.click("#show-settings")
    page.type("Off", "[name=think]")
    page.click("dialog .primary")
    page.click("#prompt")
    page.say("Hello")
    assert prompts == ["|user: Hello|assistant: <think></think>"]


@pytest.mark.thorough
def test_a_full_store_says_so_and_catches_up_once_there_is_space(blank, serve, agent_file, script):
    page = blank
    server = serve(agent_file)
    page.devtools("Storage.overrideQuotaForOrigin", origin=server.url, quotaSize=1)
    page.open(server.url)
    script("Hi.")
    page.say("Hello")
    page.expect("#storage-problem", "storage is full")
    assert page.messages() == ["Hello", "Hi."]

    page.devtools("Storage.overrideQuotaForOrigin", origin=server.url)
    page.expect("#storage-problem", [""])
    page.reload()
    assert page.messages() == ["Hello", "Hi."]


@pytest.mark.thorough
def test_an_answer_at_the_token_limit_is_marked_also_in_a_download(page, script, tmp_path):
    script("One two three")
    page.click("#show-settings")
    page.type("3" + ENTER, "[name=max_tokens]")
    page.click("#prompt")
    page.say("Count")
    assert page.texts(".note") == ["Cut off at the token limit."]

    page.devtools("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path))
    page.click("#show-settings")
    page.click("#download")
    page.until((tmp_path / "Count.md").exists)
    wanted = "# Count\n\n## You\n\nCount\n\n## tiny\n\nOne\n\n*Cut off at the token limit.*\n"
    page.until((tmp_path / "Count.md").read_text, wanted.__eq__)


def test_only_the_pages_own_files_are_served_and_the_library_is_unchanged(agent):
    assert "default-src 'none'" in agent.call("/").headers["Content-Security-Policy"]
    assert [agent.call(f"/page/{name}").status for name in ("../guard.py", "vendor", "other.js")] == [404] * 3
    library = agent.call("/page/vendor/markdown-it.esm.min.mjs").text
    assert hashlib.sha256(library.encode()).hexdigest() in agent.call("/page/vendor/README.md").text
