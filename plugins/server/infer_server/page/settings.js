// The dialog with a chat's title, system text and sampling. The names of its fields are those of the server's API.

import { byId } from "./dom.js";
import { download } from "./download.js";

export class Settings {
  #chat = null;

  /** `onChange` is called with a chat and its new settings. Those that are left to the model are not among them. */
  constructor(onChange) {
    const dialog = byId("settings");
    const form = dialog.firstElementChild;
    byId("show-settings").addEventListener("click", () => {
      this.#fill();
      dialog.showModal();
    });
    form.addEventListener("input", ({ target }) => {
      if (target === byId("title")) this.#chat.update({ title: target.value.trim() });
      else if (target.validity.valid) onChange(this.#chat, withField(this.#chat.record.settings, target));
    });
    dialog.addEventListener("cancel", event => {
      if (!form.reportValidity()) event.preventDefault();
    });
    byId("download").addEventListener("click", () => download(this.#chat));
  }

  draw(chat) {
    if (chat !== this.#chat) byId("settings").close();
    this.#chat = chat;
    byId("show-settings").classList.toggle("changed", Object.keys(chat.record.settings).length > 0);
  }

  #fill() {
    const { title, settings } = this.#chat.record;
    byId("title").value = title;
    for (const field of byId("settings").querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  }
}

function withField(settings, field) {
  const changed = { ...settings };
  if (field.value === "") delete changed[field.name];
  else if (field.type === "number") changed[field.name] = field.valueAsNumber;
  else if (field.type === "select-one") changed[field.name] = field.value === "true";
  else changed[field.name] = field.value;
  return changed;
}
