// Whatever a user or a model writes goes into the page as text nodes, never as markup.

const [model, key, clear, log, error, form, prompt, send, stop] =
  ["model", "key", "clear", "log", "error", "form", "prompt", "send", "stop"].map(id => document.getElementById(id));

let messages = [];
let running = null;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key.value && { Authorization: `Bearer ${key.value}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) {
    key.hidden = false;
    throw new Error("This server needs its API key. Enter it above.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map(event => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the reply did.");
}

async function listModels() {
  try {
    const { data } = await (await request("v1/models")).json();
    model.replaceChildren(...data.map(({ id }) => new Option(id, id)));
    error.textContent = "";
  } catch (failure) {
    error.textContent = failure.message;
  }
}

function newReply() {
  const [thought, text, note] = [element("div", "thought"), element("div", "text"), element("footer", "")];
  const details = Object.assign(element("details", "", element("summary", "", "Reasoning"), thought), { hidden: true });
  const article = element("article", "assistant", details, text, note);

  function add({ choices: [choice], usage }) {
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    if (choice?.delta.reasoning_content) thought.append(choice.delta.reasoning_content);
    if (choice?.delta.content) text.append(choice.delta.content);
    if (choice?.finish_reason === "length") note.append("The context is full. ");
    if (usage) note.append(`${usage.completion_tokens} tokens`);
    details.hidden = !thought.hasChildNodes();
    if (follows) log.scrollTop = log.scrollHeight;
  }
  return { article, text, add };
}

function setRunning(controller) {
  running = controller;
  [send.hidden, stop.hidden] = [Boolean(running), !running];
}

async function ask(content) {
  const [chat, question, reply] = [messages, element("article", "user", content), newReply()];
  const asked = { role: "user", content };
  log.append(question, reply.article);
  log.scrollTop = log.scrollHeight;
  prompt.value = error.textContent = "";
  setRunning(new AbortController());
  try {
    const body = { model: model.value, messages: [...chat, asked], stream: true, stream_options: { include_usage: true } };
    const options = { method: "POST", body: JSON.stringify(body), signal: running.signal };
    for await (const chunk of chunksOf(await request("v1/chat/completions", options))) reply.add(chunk);
  } catch (failure) {
    if (failure.name !== "AbortError") {
      error.textContent = failure.message;
      if (!reply.text.hasChildNodes()) {  // Take the turn back, so that it can be sent again.
        question.remove();
        reply.article.remove();
        prompt.value ||= content;
        return;
      }
    }
  } finally {
    setRunning(null);
  }
  chat.push(asked, { role: "assistant", content: reply.text.textContent });
}

form.addEventListener("submit", event => {
  event.preventDefault();
  if (!running && prompt.value.trim()) ask(prompt.value);
});
prompt.addEventListener("keydown", event => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    form.requestSubmit();
  }
});
stop.addEventListener("click", () => running?.abort());
clear.addEventListener("click", () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
  error.textContent = "";
});
key.addEventListener("change", listModels);
listModels();
