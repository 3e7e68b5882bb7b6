// One conversation, as data.
//
// Its messages form a tree. An edit or a retry adds a sibling, as does a second tab that sends at the same time, so no
// message replaces another. The thread that is shown runs from the root to the chat's `leaf`.

const TITLE_LENGTH = 80;

/** `crypto.randomUUID` does not exist on plain HTTP. */
export function newId() {
  const words = crypto.getRandomValues(new Uint32Array(3));
  return Array.from(words, word => word.toString(16).padStart(8, "0")).join("");
}

export class Chat {
  /** `id`, `title`, `updated`, `model`, `settings`, `leaf`, and a `draft` with `text` and the ids of its `images`. */
  record;
  /** By id. Each has `parent`, `role`, `created` and `text`. A question has `images`, and answer.js makes the rest. */
  messages = new Map();
  /** By id. Each has a `name` and a data `url`. */
  images = new Map();
  /** The answer that this tab is writing, or null. */
  running = null;
  isDeleted = false;
  #store;
  #onChange;
  #loading = null;

  constructor(record, store, onChange) {
    this.record = record;
    this.#store = store;
    this.#onChange = onChange;
  }

  get id() {
    return this.record.id;
  }

  /** What the list of chats calls it. It is empty for a chat with nothing in it. */
  get label() {
    const { title, leaf, draft } = this.record;
    if (title || leaf) return title || "Untitled";
    return draft.text.trim() || draft.images.length ? `Draft: ${titleOf(draft.text)}` : "";
  }

  /** Read its messages and images, once. */
  load() {
    this.#loading ??= Promise.all(["messages", "images"].map(table => this.#loadTable(table)));
    return this.#loading;
  }

  update(fields) {
    this.record = { ...this.record, ...fields };
    this.#save("chats", this.record);
  }

  /** The messages from the root to this one. */
  thread(leaf = this.record.leaf) {
    const found = [];
    for (let message = this.messages.get(leaf); message; message = this.messages.get(message.parent)) {
      found.push(message);
    }
    return found.reverse();
  }

  /** For the id of each message, or null for the root, the messages that follow it, oldest first. */
  branches() {
    const ordered = [...this.messages.values()].sort((a, b) => a.created - b.created);
    return Map.groupBy(ordered, message => message.parent);
  }

  /** Show the newest thread that passes through this message. */
  showBranch(message) {
    const branches = this.branches();
    let leaf = message;
    while (branches.has(leaf.id)) leaf = branches.get(leaf.id).at(-1);
    this.update({ leaf: leaf.id });
  }

  /** Add a message, and show the thread that ends in it. */
  add(fields) {
    const message = { id: newId(), chat: this.id, created: Date.now(), ...fields };
    this.saveMessage(message);
    this.update({ leaf: message.id, updated: message.created, title: this.record.title || titleOf(message.text) });
    return message;
  }

  saveMessage(message) {
    this.messages.set(message.id, message);
    this.#save("messages", message);
  }

  /** Add an image to the draft. */
  attach(fields) {
    const image = { id: newId(), chat: this.id, ...fields };
    this.images.set(image.id, image);
    this.#save("images", image);
    this.updateDraft({ images: [...this.record.draft.images, image.id] });
  }

  /** Take an image out of the draft. */
  detach(id) {
    this.images.delete(id);
    this.#store.remove("images", id);
    this.updateDraft({ images: this.record.draft.images.filter(each => each !== id) });
  }

  updateDraft(fields) {
    this.update({ draft: { ...this.record.draft, ...fields } });
  }

  /** The images with these ids. */
  imagesOf(ids) {
    return ids.flatMap(id => this.images.get(id) ?? []);
  }

  async #loadTable(table) {
    for (const record of await this.#store.read(table, this.id)) {
      if (!this[table].has(record.id)) this[table].set(record.id, record); // Another tab's news is more recent.
    }
  }

  #save(table, record) {
    if (this.isDeleted) return;
    this.#store.put(table, record);
    this.#onChange();
  }
}

function titleOf(text) {
  const words = text.trim().slice(0, 2 * TITLE_LENGTH).replace(/\s+/g, " ");
  return [...words].slice(0, TITLE_LENGTH).join("") || "An image";
}
