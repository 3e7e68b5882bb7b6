// Saves the thread that is shown as a Markdown file, with its images inside it.

import { endingOf } from "./answer-view.js";
import { element } from "./dom.js";

export function download(chat) {
  const { settings, draft } = chat.record;
  const title = chat.label || "Chat";
  const contentOf = ({ text, images }) => [...chat.imagesOf(images).map(({ url }) => `![](${url})`), text];

  const blocks = [`# ${title}`];
  if (settings.system) blocks.push("## System text", settings.system);
  chat.thread().forEach((message, index) => {
    if (message.role === "user") {
      blocks.push("## You", ...contentOf(message));
    } else {
      const ending = endingOf(message, index);
      const reasoning = message.reasoning && message.reasoning.replace(/^/gm, "> ");
      blocks.push(`## ${message.model ?? "The model"}`, reasoning, message.text, ending && `*${ending}*`);
    }
  });
  if (draft.text || draft.images.length) blocks.push("## Draft", ...contentOf(draft));

  const href = URL.createObjectURL(new Blob([blocks.filter(Boolean).join("\n\n"), "\n"], { type: "text/markdown" }));
  element("a", { href, download: `${title}.md` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
