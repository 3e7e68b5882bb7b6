// Joins the parts of the page. They change the chats, and every change leads to one `draw` of them all.
// The address's fragment names the chat that this tab shows.

import { endingOf } from "./answer-view.js";
import { Answer } from "./answer.js";
import { newId } from "./chat.js";
import { Chats } from "./chats.js";
import { Composer } from "./composer.js";
import { Connection } from "./connection.js";
import { announce, byId, setText } from "./dom.js";
import { Settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Store } from "./store.js";
import { Transcript } from "./transcript.js";

const PROGRESS_MS = 50;

let current = null;
let isDrawDue = false;
let isProgressDue = false;

const store = new Store(problem => setText(byId("storage-problem"), problem));
const chats = new Chats(store, drawSoon);
await store.open();
await chats.load();
const first = await chatInAddress();

const connection = new Connection({
  onChange: drawSoon,
  onChoose: model => chats.configure(current, { model }),
  onKeyAccepted: () => composer.focus(),
});
const composer = new Composer((chat, question) => ask(chat, question, chat.record.leaf));
const transcript = new Transcript({ onAsk: ask, onAnswerAgain: answerAgain });
const sidebar = new Sidebar(id => chats.remove(id));
const settings = new Settings((chat, changed) => chats.configure(chat, { settings: changed }));

byId("new-chat").addEventListener("click", () => {
  if (current.label) location.hash = newId();
  sidebar.close();
  composer.focus();
});
addEventListener("hashchange", showChatInAddress);
addEventListener("keydown", event => {
  if (event.key === "Escape" && !event.isComposing && !byId("settings").open) current.running?.stop();
});
addEventListener("beforeunload", event => {
  for (const chat of chats.list()) chat.running?.prepareToLeave();
  if (store.isBehind) event.preventDefault();
});

// What was typed while the store was opening must not be drawn over.
if (byId("prompt").value) first.updateDraft({ text: first.record.draft.text + byId("prompt").value });
show(first);
connection.refresh();

function ask(chat, { text, images }, parent) {
  answer(chat, chat.add({ role: "user", parent, text, images }));
}

function answerAgain(chat, previous, continued) {
  answer(chat, chat.messages.get(previous.parent), { previous, continued });
}

async function answer(chat, question, options) {
  chat.update({ model: connection.modelFor(chat) });
  const running = new Answer(chat, connection, question, options);
  transcript.scrollToEnd();
  composer.focus();
  announce("The model is answering.");
  await running.write(drawProgressSoon);
  const ending = endingOf(running.message, chat.thread(question.id).length);
  if (chat === current) announce(`${running.message.text} ${ending}`);
  connection.refresh();
}

async function chatInAddress() {
  if (!location.hash) history.replaceState(null, "", `#${newId()}`);
  const chat = chats.get(location.hash.slice(1));
  await chat.load();
  return chat;
}

async function showChatInAddress() {
  const chat = await chatInAddress();
  if (location.hash === `#${chat.id}`) show(chat); // The user may have gone on to another meanwhile.
}

function show(chat) {
  current = chat;
  draw();
  if (!byId("chats").offsetParent || document.activeElement === document.body) composer.focus();
}

function draw() {
  isDrawDue = false;
  if (current.isDeleted) {
    history.replaceState(null, "", `#${newId()}`);
    current = chats.get(location.hash.slice(1));
  }
  document.title = current.record.title ? `${current.record.title} · infer` : "infer";
  sidebar.draw(chats.list(), current);
  connection.draw(current);
  settings.draw(current);
  composer.draw(current);
  drawTranscript();
}

function drawTranscript() {
  transcript.draw(current, connection.cardOf(current.running?.message.model)?.loaded === false);
}

function drawSoon() {
  if (isDrawDue || !current) return;
  isDrawDue = true;
  queueMicrotask(draw);
}

function drawProgressSoon() {
  if (isProgressDue) return;
  isProgressDue = true;
  setTimeout(() => {
    isProgressDue = false;
    drawTranscript();
  }, PROGRESS_MS);
}
