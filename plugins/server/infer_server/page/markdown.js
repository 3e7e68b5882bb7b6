// Shows Markdown while it is being written. markdown-it only parses: the elements are built here, from its tokens.

import { actionButton, element, patchChildren } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
parser.validateLink = url => /^(https?:\/\/|mailto:)/i.test(url);

/** More text can change the last block, and can join it to the one before, as "2" does when it becomes "2. Next". */
const OPEN_BLOCKS = 2;
/** Open blocks of more characters than this are parsed again only when they have grown by `GROWTH`. */
const LONG_TAIL = 4000;
const GROWTH = 1.02;

/** A text that grows at its end. The time that it takes to show is linear in its length. */
export class MarkdownView {
  element = element("div", { class: "text markdown" });
  /** How many characters, and how many child elements, belong to blocks that can no longer change. */
  #settledLength = 0;
  #settledBlocks = 0;
  #parsedLength = 0;
  #shownLength = 0;

  /** Show a text that begins with the one shown before. */
  grow(text) {
    if (text.length === this.#shownLength) return;
    const parsedTail = this.#parsedLength - this.#settledLength;
    const tail = text.slice(this.#settledLength);
    if (parsedTail > LONG_TAIL && tail.length < parsedTail * GROWTH) {
      lastTextHolder(this.element).append(text.slice(this.#shownLength));
    } else {
      this.#showTail(tail);
      this.#parsedLength = text.length;
    }
    this.#shownLength = text.length;
  }

  /** Show a whole text. It is parsed in one piece, since a link may be defined far from its use. */
  show(text) {
    patchChildren(this.element, build(parser.parse(text, {})));
    this.#settledLength = 0;
    this.#settledBlocks = 0;
    this.#parsedLength = text.length;
    this.#shownLength = text.length;
  }

  #showTail(tail) {
    const tokens = parser.parse(tail, {});
    patchChildren(this.element, build(tokens), this.#settledBlocks);
    const starts = tokens.filter(token => token.level === 0 && token.nesting >= 0 && token.tag);
    const settled = starts.length - OPEN_BLOCKS;
    if (settled > 0) {
      this.#settledBlocks += settled;
      this.#settledLength += offsetOfLine(tail, starts[settled].map[0]);
    }
  }
}

function offsetOfLine(text, line) {
  const lineEnd = [...text.matchAll(/\r\n?|\n/g)][line - 1];
  return lineEnd.index + lineEnd[0].length;
}

function lastTextHolder(root) {
  let holder = root;
  while (holder.lastChild instanceof Element && holder.lastChild.hasChildNodes()) holder = holder.lastChild;
  return holder;
}

/** The nodes for a flat list of tokens, in which a `nesting` of 1 opens an element and -1 closes it. */
function build(tokens) {
  const open = [new DocumentFragment()];
  for (const token of tokens) {
    if (token.hidden) continue;
    if (token.nesting < 0) {
      open.pop();
    } else if (token.nesting > 0) {
      const opened = container(token);
      open.at(-1).append(token.tag === "table" ? element("div", { class: "table" }, opened) : opened);
      open.push(opened);
    } else {
      for (const node of leaves(token)) open.at(-1).append(node);
    }
  }
  return [...open[0].childNodes];
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"), token.attrGet("title"));
  return element(token.tag, {
    dir: token.block && token.level === 0 ? "auto" : null,
    start: token.attrGet("start"),
    class: token.attrGet("style")?.replace("text-align:", "") ?? null,
  });
}

function leaves(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return [codeBlock(token.content, token.info.trim().split(/\s/)[0])];
    case "code_inline":
      return [element("code", {}, token.content)];
    case "softbreak":
    case "hardbreak":
    case "hr":
      return [element(token.tag)];
    case "image": // Fetching it would tell another site whatever the model had put in the address.
      return [link(token.attrGet("src"), token.attrGet("title"), `Image: ${token.content || token.attrGet("src")}`)];
    default:
      return token.content ? [token.content] : [];
  }
}

function link(href, title, ...children) {
  return element("a", { href: href || null, title, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

function codeBlock(code, language) {
  const caption = element("figcaption", {}, element("span", {}, language), actionButton("copyCode", "Copy"));
  return element("figure", {}, caption, element("pre", {}, element("code", {}, code)));
}
