"""The chat page, as a user works it."""

import json
import time

ENTER, ESCAPE, SHIFT_ENTER = "\ue007", "\ue00c", "\ue008\ue007\ue000"

_DUMP_STORE = """
const resultOf = request => new Promise(resolve => request.onsuccess = () => resolve(request.result));
const database = await resultOf(indexedDB.open("infer"));
const tables = {};
for (const name of database.objectStoreNames) {
  const table = database.transaction(name).objectStore(name);
  tables[name] = { indexes: [...table.indexNames], records: await resultOf(table.getAll()) };
}
database.close();
return { version: database.version, tables };
"""

_FILL_STORE = """
const [{ version, tables }] = given;
const opening = indexedDB.open("infer", version);
opening.onupgradeneeded = () => {
  for (const [name, { indexes, records }] of Object.entries(tables)) {
    const table = opening.result.createObjectStore(name, { keyPath: "id" });
    indexes.forEach(index => table.createIndex(index, index));
    records.forEach(record => table.put(record));
  }
};
await new Promise(resolve => opening.onsuccess = resolve);
opening.result.close();
"""


class ChatPage:
    def __init__(self, browser):
        self.browser = browser
        self.texts = browser.texts
        self.evaluate = browser.evaluate

    def devtools(self, command, **parameters):
        return self.browser.call("/goog/cdp/execute", cmd=command, params=parameters)

    def run(self, body, *given):
        """Run the body of an async function, in which `given` is the list of arguments."""
        script = f"return (async given => {{ {body} }})(arguments)"
        return self.browser.call("/execute/sync", script=script, args=given)

    def forget(self, server):
        """Leave the page, and clear what it has stored for this server."""
        self.browser.call("/url", url=f"{server.url}/health")
        self.devtools("Storage.clearDataForOrigin", origin=server.url, storageTypes="indexeddb,local_storage")

    def open(self, url):
        self.browser.call("/url", url=url)
        self._wait_for_models()

    def reload(self):
        self.browser.call("/refresh")
        self._wait_for_models()

    def expect(self, selector, wanted):
        """Wait until the texts of the matching elements are these, or until one of them contains this one."""
        if isinstance(wanted, str):
            self.until(lambda: self.texts(selector), lambda found: any(wanted in text for text in found))
        else:
            self.until(lambda: self.texts(selector), wanted.__eq__)

    @staticmethod
    def until(look, is_right=bool):
        deadline = time.monotonic() + 60
        while not is_right(found := look()):
            assert time.monotonic() < deadline, f"it stayed {found!r}"
            time.sleep(0.03)

    def click(self, selector):
        self.browser.act(selector, "click")

    def act(self, action, article=":last-child"):
        self.click(f"article{article} [data-action={action}]")

    def type(self, text, selector="#prompt"):
        self.browser.act(selector, "value", text=text)

    def press(self, key):
        """Press a key wherever the focus is."""
        strokes = [{"type": kind, "value": key} for kind in ("keyDown", "keyUp")]
        self.browser.call("/actions", actions=[{"type": "key", "id": "keys", "actions": strokes}])

    def paste(self, text):
        """Put text where the focus is in one piece, which is far quicker than typing it."""
        self.devtools("Input.insertText", text=text)

    def send(self, text):
        self.paste(text)
        self.press(ENTER)

    def say(self, text):
        self.send(text)
        self.wait_for_answer()

    def wait_for_answer(self):
        self.expect("#stop[hidden]", ["Stop"])

    def value(self, selector="#prompt"):
        return self.evaluate(f"document.querySelector({json.dumps(selector)}).value")

    def focused(self):
        return self.evaluate("document.activeElement.id || document.activeElement.dataset.action")

    def messages(self):
        return self.texts("article .text")

    def stored(self):
        return self.run(_DUMP_STORE)

    def store(self, dump):
        self.run(_FILL_STORE, dump)

    def _wait_for_models(self):
        self.until(lambda: self.texts("#model option:not([value='']), #server-problem:not(:empty)"))
