// What the page knows of its server: the models on offer, the API key, and why it cannot be used at present.

import { byId, element, patchChildren, setText } from "./dom.js";
import { listModels } from "./server.js";

const KEY_NAME = "infer-api-key";
const REFRESH_MS = 10_000;
const NO_MODELS = "This server has no model that can chat. Download one with `infer pull`, and it will appear here.";

export class Connection {
  key = "";
  #cards = [];
  #onChange;
  #onKeyAccepted;
  /** Counts the requests for the list, so that a late reply to an old one is passed over. */
  #requests = 0;

  constructor({ onChange, onChoose, onKeyAccepted }) {
    this.#onChange = onChange;
    this.#onKeyAccepted = onKeyAccepted;
    withWebStorage(() => {
      this.key = sessionStorage.getItem(KEY_NAME) ?? localStorage.getItem(KEY_NAME) ?? "";
    });

    byId("model").addEventListener("change", () => onChoose(byId("model").value));
    byId("key-form").addEventListener("submit", event => {
      event.preventDefault();
      this.#tryKey(byId("key").value.trim());
    });
    byId("forget-key").addEventListener("click", () => {
      this.#forgetKey();
      byId("settings").close();
      this.refresh();
    });

    const refreshIfSeen = () => {
      if (!document.hidden && byId("key-form").hidden) this.refresh();
    };
    setInterval(refreshIfSeen, REFRESH_MS);
    addEventListener("focus", refreshIfSeen);
    document.addEventListener("visibilitychange", refreshIfSeen);
    byId("model").addEventListener("focus", refreshIfSeen);
  }

  cardOf(model) {
    return this.#cards.find(card => card.id === model);
  }

  /** The model that a chat would use: its own while that is offered, or else one that needs no loading. */
  modelFor(chat) {
    const card = this.cardOf(chat.record.model) ?? this.#cards.find(each => each.loaded) ?? this.#cards[0];
    return card?.id ?? chat.record.model;
  }

  /** List the models again, and say whether that worked. */
  async refresh() {
    this.#requests += 1;
    const number = this.#requests;
    let failure = null;
    const cards = await listModels(this.key).catch(error => {
      failure = error;
    });
    if (number === this.#requests) {
      this.#cards = cards ?? this.#cards;
      this.#showProblem(failure);
      this.#onChange();
    }
    return !failure;
  }

  draw(chat) {
    const options = this.#cards.map(({ id }) => element("option", { value: id }, id));
    patchChildren(byId("model"), options.length ? options : [element("option", { value: "" }, "No model")]);
    const chosen = options.length ? this.modelFor(chat) : "";
    if (byId("model").value !== chosen) byId("model").value = chosen;
    byId("forget-key").hidden = !this.key;
  }

  #showProblem(failure) {
    setText(byId("server-problem"), failure?.message ?? (this.#cards.length ? "" : NO_MODELS));
    const form = byId("key-form");
    if (!failure) {
      form.hidden = true;
    } else if (failure.needsKey && form.hidden) {
      form.hidden = false;
      byId("key").focus();
    }
  }

  async #tryKey(key) {
    this.#forgetKey();
    this.key = key;
    setText(byId("server-problem"), ""); // So that a second wrong key is announced too.
    if (!(await this.refresh())) {
      byId("key").select();
      return;
    }
    withWebStorage(() => (byId("remember-key").checked ? localStorage : sessionStorage).setItem(KEY_NAME, key));
    byId("key").value = "";
    this.#onKeyAccepted();
  }

  #forgetKey() {
    this.key = "";
    withWebStorage(() => [sessionStorage, localStorage].forEach(storage => storage.removeItem(KEY_NAME)));
  }
}

/** A browser that blocks sites' data throws at any use of it. The key then lasts until a reload. */
function withWebStorage(work) {
  try {
    work();
  } catch (error) {
    console.warn("The API key cannot be kept.", error);
  }
}
