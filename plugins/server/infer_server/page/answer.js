// Gets one answer from the server, and keeps its message up to date.

import { streamChat } from "./server.js";

const SAVE_EVERY_MS = 1000;
/** A chat that does not fit loses this share of its messages at once, so later turns reuse the cached prefix. */
const SHARE_TO_SKIP = 0.3;
const TOO_LONG = "This is too long for the model, even without the earlier messages. Edit it, or choose another model.";

/**
 * An answer that is being written. Its message has `text`, `reasoning`, `model`, `tokens`, the number of the thread's
 * first messages that were `skipped` to make it fit, and a `status`:
 *
 * - "unfinished" until it ends, and for good if the page is closed before that;
 * - "done", "stopped", or "failed" with an `error`;
 * - "limit" or "full", when the token limit or the end of the context has cut it off.
 */
export class Answer {
  message;
  #chat;
  #connection;
  #thread;
  #continued;
  #controller = new AbortController();
  #savedAt = performance.now();
  #isLeaving = false;

  /** Answer `question`, as a new version of the answer `previous` if there is one. That may be `continued`. */
  constructor(chat, connection, question, { previous = null, continued = false } = {}) {
    this.#chat = chat;
    this.#connection = connection;
    this.#thread = chat.thread(question.id);
    this.#continued = continued ? previous : null;
    const isReplaced = previous && isEmpty(previous) && previous.status !== "unfinished";
    this.message = chat.add({
      ...(isReplaced && { id: previous.id }),
      parent: question.id,
      role: "assistant",
      text: this.#continued?.text ?? "",
      reasoning: this.#continued?.reasoning ?? "",
      model: chat.record.model,
      tokens: this.#continued?.tokens ?? 0,
      skipped: 0,
      status: "unfinished",
      error: null,
    });
  }

  stop() {
    this.#controller.abort();
  }

  /** Save what there is. The browser is about to cut the connection, which is no failure of the server's. */
  prepareToLeave() {
    this.#isLeaving = true;
    this.#save();
  }

  /** Write the answer, calling `onProgress` as it grows. A failure ends up in the message. */
  async write(onProgress) {
    this.#chat.running = this;
    try {
      this.message.status = await this.#streamWhatFits(onProgress);
    } catch (error) {
      if (this.#controller.signal.aborted) this.message.status = "stopped";
      else if (!this.#isLeaving) Object.assign(this.message, { status: "failed", error: error.message });
    }
    this.#chat.running = null;
    this.#save();
  }

  #save() {
    this.#savedAt = performance.now();
    this.#chat.saveMessage(this.message);
  }

  /** Try the whole thread, and then less and less of it. The server refuses a long one before the model runs. */
  async #streamWhatFits(onProgress) {
    const last = this.#thread.length - 1;
    if (this.#continued?.status === "full") this.message.skipped = this.#skipMore(this.#continued.skipped);
    while (true) {
      try {
        return await this.#stream(onProgress);
      } catch (error) {
        if (!error.isTooLong) throw error;
        if (this.message.skipped === last) {
          this.message.skipped = 0;
          throw error.status === 413 ? error : new Error(TOO_LONG);
        }
        const before = this.#continued ?? this.#thread.at(-2);
        const canResume = before.model === this.message.model && before.skipped > this.message.skipped;
        this.message.skipped = canResume ? before.skipped : this.#skipMore(this.message.skipped);
      }
    }
  }

  /** The index of a later question. Questions and answers alternate, so it is even. */
  #skipMore(skipped) {
    const last = this.#thread.length - 1;
    const exchanges = Math.ceil(((last - skipped) / 2) * SHARE_TO_SKIP);
    return skipped + 2 * exchanges;
  }

  /** Send one request, and give the status with which it ended. */
  async #stream(onProgress) {
    const { message } = this;
    let reason = null;
    let totalTokens = 0;
    for await (const { choices, usage } of streamChat(this.#request(), this.#connection.key, this.#controller.signal)) {
      message.reasoning += choices[0]?.delta.reasoning_content ?? "";
      message.text += choices[0]?.delta.content ?? "";
      reason = choices[0]?.finish_reason ?? reason;
      if (usage) {
        message.tokens += usage.completion_tokens;
        totalTokens = usage.total_tokens;
      }
      if (performance.now() - this.#savedAt > SAVE_EVERY_MS) {
        this.#isLeaving = false; // The user has chosen to stay.
        this.#save();
      }
      onProgress();
    }
    if (reason !== "length") return "done";
    await this.#connection.refresh(); // A model's context is known only once it is loaded.
    return totalTokens >= (this.#connection.cardOf(message.model)?.context ?? Infinity) ? "full" : "limit";
  }

  #request() {
    const { system, ...options } = this.#chat.record.settings;
    const shown = this.#thread.slice(this.message.skipped).filter(each => each.role === "user" || each.text);
    const messages = shown.map(each => ({ role: each.role, content: this.#contentOf(each) }));
    if (system?.trim()) messages.unshift({ role: "system", content: system });
    if (this.#continued) {
      const { text, reasoning } = this.#continued;
      const begun = text ? { content: text } : { reasoning_content: reasoning };
      messages.push({ role: "assistant", prefix: true, ...begun });
    }
    return { model: this.message.model, messages, ...options };
  }

  #contentOf({ text, images = [] }) {
    if (!images.length) return text;
    const parts = this.#chat.imagesOf(images).map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return text ? [...parts, { type: "text", text }] : parts;
  }
}

export function isEmpty(answer) {
  return !answer.text && !answer.reasoning;
}

/** Whether the model could go on with an answer, which has so many messages before it in its thread. */
export function canContinue(answer, earlier) {
  if (answer.status === "full" && answer.skipped >= earlier - 1) return false;
  return answer.status !== "done" && !isEmpty(answer);
}
