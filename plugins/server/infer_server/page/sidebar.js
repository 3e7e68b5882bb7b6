// The list of chats. Each is a link, so the browser's Back button and "open in a new tab" work.

import { actionButton, byId, element, onAction, patchChildren } from "./dom.js";

export class Sidebar {
  #shown = "";

  /** `onDelete` is called with the id of a chat. */
  constructor(onDelete) {
    byId("show-chats").addEventListener("click", () => setOpen(byId("show-chats").ariaExpanded !== "true"));
    byId("chats").addEventListener("click", event => {
      if (event.target.closest("a")) this.close();
    });
    onAction(byId("chats"), {
      delete: button => {
        if (!confirm(`Delete “${button.previousElementSibling.textContent}”? This cannot be undone.`)) return;
        byId("new-chat").focus();
        onDelete(button.value);
      },
    });
  }

  /** Give the conversation its place back, on a screen that is too narrow for both. */
  close() {
    setOpen(false);
  }

  draw(chats, current) {
    const entries = chats.map(chat => ({ id: chat.id, label: chat.label, isCurrent: chat === current }));
    const wanted = JSON.stringify(entries);
    if (wanted !== this.#shown) patchChildren(byId("chats").firstElementChild, entries.map(itemOf));
    this.#shown = wanted;
  }
}

function setOpen(isOpen) {
  byId("show-chats").ariaExpanded = String(isOpen);
}

function itemOf({ id, label, isCurrent }) {
  const attributes = { href: `#${id}`, title: label, dir: "auto", "aria-current": isCurrent ? "page" : null };
  const button = actionButton("delete", "×", { value: id, "aria-label": `Delete ${label}` });
  return element("li", {}, element("a", attributes, label), button);
}
