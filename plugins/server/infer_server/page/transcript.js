// Shows a chat's thread, with the buttons under each message, and follows an answer as it grows.

import { AnswerView } from "./answer-view.js";
import { canContinue } from "./answer.js";
import { copy } from "./clipboard.js";
import { actionButton, byId, element, onAction, patchChildren } from "./dom.js";
import { QuestionView } from "./question-view.js";

/** Within so many pixels of the end, the reader is taken to be following the answer. */
const NEAR_END = 40;

export class Transcript {
  #chat = null;
  /** For each message that is shown: its `message`, `view` and `versions`, and what was last drawn of them. */
  #rows = [];
  #onAsk;
  #onAnswerAgain;
  #refocus = null;
  #follows = true;

  /** `onAsk` gets a chat, a question and its parent's id. `onAnswerAgain` gets a chat, an answer and `continued`. */
  constructor({ onAsk, onAnswerAgain }) {
    this.#onAsk = onAsk;
    this.#onAnswerAgain = onAnswerAgain;
    const scroller = byId("transcript");
    let lastTop = 0;
    scroller.addEventListener("scroll", () => {
      const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;
      if (isAtEnd || scroller.scrollTop < lastTop) this.#follows = isAtEnd;
      lastTop = scroller.scrollTop;
    });
    // The window, the composer and images that have just been decoded all move the end.
    new ResizeObserver(() => this.#follow()).observe(scroller);
    scroller.addEventListener("load", () => this.#follow(), { capture: true });

    onAction(byId("log"), {
      copy: button => copy(this.#rowOf(button).message.text, button),
      copyCode: button => copy(button.closest("figure").querySelector("code").textContent.replace(/\n$/, ""), button),
      edit: button => this.#edit(this.#rowOf(button)),
      retry: button => this.#onAnswerAgain(this.#chat, this.#rowOf(button).message, false),
      continue: button => this.#onAnswerAgain(this.#chat, this.#rowOf(button).message, true),
      previous: button => this.#switchVersion(button, -1),
      next: button => this.#switchVersion(button, 1),
    });
  }

  scrollToEnd() {
    this.#follows = true;
    this.#follow();
  }

  /** `isLoading` says that the running answer, if there is one, waits for its model to load. */
  draw(chat, isLoading) {
    const isNewChat = chat !== this.#chat;
    this.#chat = chat;
    const thread = chat.thread();
    const changed = this.#rows.findIndex((row, index) => !isSameMessage(row.message, thread[index]));
    if (changed >= 0) this.#rows.splice(changed).forEach(row => row.view.element.remove());

    const branches = chat.branches();
    thread.forEach((message, index) => {
      this.#rows[index] ??= this.#addRow(message);
      Object.assign(this.#rows[index], { message, versions: branches.get(message.parent) });
      this.#drawRow(this.#rows[index], index, index === thread.length - 1, isLoading);
    });

    this.#refocus?.();
    this.#refocus = null;
    if (isNewChat) this.#follows = true;
    this.#follow();
  }

  #follow() {
    if (this.#follows) byId("transcript").scrollTop = byId("transcript").scrollHeight;
  }

  #addRow(message) {
    const isQuestion = message.role === "user";
    const view = isQuestion ? new QuestionView(message, this.#chat.imagesOf(message.images)) : new AnswerView();
    byId("log").append(view.element);
    return { view, state: null, wasBusy: false };
  }

  #drawRow(row, index, isLast, isLoading) {
    const { message, view, versions } = row;
    const { running } = this.#chat;
    if (message === running?.message) {
      view.drawRunning(message, isLoading);
      view.footer.replaceChildren();
      return;
    }
    const state = [message.status, message.text.length, message.reasoning?.length, versions.length, isLast].join();
    if (state !== row.state && message.role === "assistant") view.draw(message, index);
    if (state !== row.state || row.wasBusy !== Boolean(running)) {
      patchChildren(view.footer, footerOf(row, index, isLast, Boolean(running)));
    }
    row.state = state;
    row.wasBusy = Boolean(running);
  }

  #rowOf(button) {
    return this.#rows.find(row => row.view.element.contains(button));
  }

  #edit({ message, view }) {
    this.#follows = false;
    view.edit(question => {
      if (this.#chat.running) return false;
      this.#onAsk(this.#chat, question, message.parent);
      return true;
    });
  }

  #switchVersion(button, step) {
    const row = this.#rowOf(button);
    const index = this.#rows.indexOf(row);
    this.#follows = false;
    this.#refocus = () => this.#rows[index].view.footer.querySelector(`[data-action=${button.dataset.action}]`).focus();
    this.#chat.showBranch(row.versions[row.versions.indexOf(row.message) + step]);
  }
}

/** A retry takes over the id of an answer that was empty. */
function isSameMessage(shown, wanted) {
  return shown.id === wanted?.id && shown.created === wanted.created;
}

function footerOf({ message, versions }, index, isLast, isBusy) {
  const button = (action, label, { isOff = isBusy, name = null } = {}) =>
    actionButton(action, label, { "aria-disabled": String(isOff), "aria-label": name });
  const parts = [];
  if (versions.length > 1) {
    const number = versions.indexOf(message) + 1;
    parts.push(
      button("previous", "‹", { isOff: isBusy || number === 1, name: "Previous version" }),
      element("span", { class: "version" }, `${number} of ${versions.length}`),
      button("next", "›", { isOff: isBusy || number === versions.length, name: "Next version" }),
    );
  }
  if (message.text) parts.push(actionButton("copy", "Copy"));
  if (message.role === "user") return [...parts, button("edit", "Edit")];
  parts.push(button("retry", "Retry"));
  if (isLast && canContinue(message, index)) parts.push(button("continue", "Continue"));
  const about = [message.model, message.tokens && `${message.tokens.toLocaleString("en")} tokens`].filter(Boolean);
  return [...parts, element("span", { class: "about" }, about.join(" · "))];
}
