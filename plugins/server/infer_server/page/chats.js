// All the conversations of this browser, kept in step with the store and with other tabs.

import { Chat } from "./chat.js";

export class Chats {
  #store;
  #onChange;
  #byId = new Map();
  /** The model and the settings that a new chat starts with. */
  #defaults = { id: "defaults", model: null, settings: {} };

  constructor(store, onChange) {
    this.#store = store;
    this.#onChange = onChange;
    store.onChange = (table, id, record) => {
      this.#receive(table, id, record);
      onChange();
    };
  }

  async load() {
    for (const table of ["preferences", "chats"]) {
      for (const record of await this.#store.read(table)) this.#receive(table, record.id, record);
    }
  }

  /** The chats that have anything in them, the newest first. */
  list() {
    return [...this.#byId.values()].filter(chat => chat.label).sort((a, b) => b.record.updated - a.record.updated);
  }

  /** The chat with this id, or a new one, which is stored at its first change. */
  get(id) {
    if (!this.#byId.has(id)) {
      const { model, settings } = this.#defaults;
      const draft = { text: "", images: [] };
      const record = { id, title: "", updated: Date.now(), model, settings, leaf: null, draft };
      this.#byId.set(id, new Chat(record, this.#store, this.#onChange));
    }
    return this.#byId.get(id);
  }

  /** Set the `model` or the `settings` of a chat, and of those that are begun later. */
  configure(chat, fields) {
    chat.update(fields);
    this.#defaults = { ...this.#defaults, ...fields };
    this.#store.put("preferences", this.#defaults);
  }

  remove(id) {
    this.#forget(id);
    this.#store.removeChat(id);
    this.#onChange();
  }

  #forget(id) {
    const chat = this.get(id);
    chat.isDeleted = true;
    chat.running?.stop();
    this.#byId.delete(id);
  }

  #receive(table, id, record) {
    if (table === "preferences") this.#defaults = record;
    else if (table === "chats" && record) this.get(id).record = record;
    else if (table === "chats") this.#forget(id);
    else if (record) this.get(record.chat)[table].set(id, record);
  }
}
