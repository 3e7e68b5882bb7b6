// Shows one of the model's messages: its reasoning, its text, and whatever is not as it should be.

import { canContinue, isEmpty } from "./answer.js";
import { element, patchChildren } from "./dom.js";
import { MarkdownView } from "./markdown.js";

export class AnswerView {
  footer = element("footer");
  #thought = element("div", { class: "thought", dir: "auto" });
  #reasoning = element("details", { hidden: "" }, element("summary", {}, "Reasoning"), this.#thought);
  #markdown = new MarkdownView();
  #notes = element("div");
  #shownReasoning = 0;
  #isThinking = false;
  element = element(
    "article",
    { class: "assistant" },
    element("h2", { class: "spoken" }, "The model"),
    this.#reasoning,
    this.#markdown.element,
    this.#notes,
    this.footer,
  );

  /** Show an answer that this tab is writing. */
  drawRunning(answer, isLoading) {
    this.#drawReasoning(answer.reasoning, !answer.text);
    this.#markdown.grow(answer.text);
    const waiting = isLoading ? `Loading ${answer.model}…` : "Waiting for the model…";
    patchChildren(this.#notes, isEmpty(answer) ? [note("waiting", waiting)] : []);
    this.element.ariaBusy = "true";
  }

  /** Show an answer that has so many messages before it in its thread. */
  draw(answer, earlier) {
    this.#drawReasoning(answer.reasoning, false);
    if (answer.status === "unfinished") this.#markdown.grow(answer.text);
    else this.#markdown.show(answer.text);
    const ending = endingOf(answer, earlier);
    const notes = ending ? [note(answer.status, ending)] : [];
    if (answer.skipped) {
      const text = `The chat is too long for the model, so it did not see the first ${answer.skipped} messages.`;
      notes.unshift(note("skipped", text));
    }
    patchChildren(this.#notes, notes);
    this.element.ariaBusy = null;
  }

  /** The reasoning is open while it is all that there is to read. */
  #drawReasoning(reasoning, isThinking) {
    if (!reasoning) return;
    if (reasoning.length > this.#shownReasoning) this.#thought.append(reasoning.slice(this.#shownReasoning));
    this.#shownReasoning = reasoning.length;
    this.#reasoning.hidden = false;
    if (isThinking !== this.#isThinking) this.#reasoning.open = isThinking;
    this.#isThinking = isThinking;
  }
}

/** Why an answer is not complete, or "" if it is. */
export function endingOf(answer, earlier) {
  switch (answer.status) {
    case "unfinished":
      return "Unfinished: the page was closed or reloaded, or another tab is still writing this.";
    case "stopped":
      return "Stopped.";
    case "failed":
      return `Failed. ${answer.error}`;
    case "limit":
      return "Cut off at the token limit.";
    case "full":
      return canContinue(answer, earlier)
        ? "Cut off, because the context is full. Continue makes room by leaving out the oldest messages."
        : "Cut off, because this exchange alone fills the context. Ask for less at a time, or choose another model.";
    default:
      return answer.text.trim() ? "" : "The model gave no answer.";
  }
}

function note(kind, text) {
  return element("p", { class: `note ${kind}` }, text);
}
