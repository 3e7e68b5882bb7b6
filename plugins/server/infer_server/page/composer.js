// The box in which the next message is written. What it holds is the chat's draft.

import { byId, isTouchScreen, onAction, setText, submitOnEnter } from "./dom.js";
import { readImage, removablePicture } from "./images.js";

export class Composer {
  #chat = null;
  #shownImages = "";
  /** Settles when the files that have been chosen so far are read. */
  #reading = Promise.resolve();

  /** `onSend` is called with a chat and a question's `text` and `images`. */
  constructor(onSend) {
    const prompt = byId("prompt");
    submitOnEnter(prompt);
    prompt.addEventListener("input", () => this.#chat.updateDraft({ text: prompt.value }));
    byId("composer").addEventListener("submit", event => {
      event.preventDefault();
      this.#send(this.#chat, onSend);
    });
    // Stop is beside Send and never takes its place, where a double-click would reach it.
    byId("stop").addEventListener("click", () => this.#chat.running?.stop());

    byId("attach").addEventListener("click", () => byId("files").click());
    byId("files").addEventListener("change", ({ target }) => {
      this.#attach(target.files);
      target.value = "";
    });
    prompt.addEventListener("paste", ({ clipboardData }) => {
      // Office programs put a picture of the text beside the text.
      if (!clipboardData.types.includes("text/plain")) this.#attach(clipboardData.files);
    });
    for (const type of ["dragover", "drop"]) {
      addEventListener(type, event => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        if (type === "drop") this.#attach(event.dataTransfer.files);
      });
    }
    onAction(byId("attached"), {
      removeImage: button => {
        this.#chat.detach(button.value);
        this.focus();
      },
    });
  }

  /** On a touch screen, focusing the text would raise the keyboard over the answer. */
  focus() {
    byId(isTouchScreen() ? "send" : "prompt").focus();
  }

  draw(chat) {
    if (chat !== this.#chat) setText(byId("image-problem"), "");
    this.#chat = chat;
    const { text, images } = chat.record.draft;
    if (byId("prompt").value !== text) byId("prompt").value = text;
    if (this.#shownImages !== images.join()) {
      this.#shownImages = images.join();
      byId("attached").replaceChildren(...chat.imagesOf(images).map(removablePicture));
    }
    if (!chat.running && document.activeElement === byId("stop")) this.focus();
    byId("stop").hidden = !chat.running;
    byId("send").ariaDisabled = String(!canSend(chat)); // A button that is `disabled` would lose the focus.
  }

  async #send(chat, onSend) {
    this.focus();
    await this.#reading;
    if (!canSend(chat)) return;
    const { draft } = chat.record;
    setText(byId("image-problem"), "");
    chat.updateDraft({ text: "", images: [] });
    onSend(chat, draft);
  }

  #attach(fileList) {
    const chat = this.#chat;
    const files = [...fileList];
    this.#reading = this.#reading.then(async () => {
      const problems = [];
      for (const file of files) {
        await readImage(file).then(image => chat.attach(image), error => problems.push(error.message));
      }
      setText(byId("image-problem"), problems.join(" "));
    });
  }
}

function canSend(chat) {
  const { text, images } = chat.record.draft;
  return !chat.running && Boolean(text.trim() || images.length);
}
