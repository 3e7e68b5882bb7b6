// Shows one of the user's messages, and lets them edit it.

import { actionButton, element, onAction, submitOnEnter } from "./dom.js";
import { picture, removablePicture } from "./images.js";

export class QuestionView {
  footer = element("footer");
  element;
  #question;
  #images;

  constructor(question, images) {
    this.#question = question;
    this.#images = images;
    this.element = element(
      "article",
      { class: "user" },
      element("h2", { class: "spoken" }, "You"),
      element("div", { class: "images" }, ...images.map(picture)),
      element("div", { class: "text", dir: "auto" }, question.text),
      this.footer,
    );
  }

  /** Open a form in the message's place. `onSend` gets the new `text` and `images`, and says whether it sent them. */
  edit(onSend) {
    const text = element("textarea", { rows: 4, dir: "auto", "aria-label": "Edited message" }, this.#question.text);
    const images = element("div", { class: "images" }, ...this.#images.map(removablePicture));
    const send = element("button", { class: "primary" }, "Send");
    const buttons = element("div", { class: "buttons" }, actionButton("cancel", "Cancel"), send);
    const form = element("form", { class: "box" }, images, text, buttons);
    const cancel = () => {
      form.remove();
      this.footer.querySelector("[data-action=edit]").focus();
    };

    submitOnEnter(text);
    onAction(form, {
      cancel,
      removeImage: button => {
        button.parentElement.remove();
        text.focus();
      },
    });
    form.addEventListener("keydown", event => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      cancel();
    });
    form.addEventListener("submit", event => {
      event.preventDefault();
      const kept = Array.from(images.querySelectorAll("button"), button => button.value);
      if ((text.value.trim() || kept.length) && onSend({ text: text.value, images: kept })) form.remove();
    });

    this.element.append(form);
    text.focus();
    text.setSelectionRange(text.value.length, text.value.length);
  }
}
