// Builds and updates elements. Whatever a user or a model writes goes in as text nodes, never as markup.

export function byId(id) {
  return document.getElementById(id);
}

/** Make an element. An attribute that is null is left out. */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null) made.setAttribute(name, value);
  }
  made.append(...children);
  return made;
}

/** A button whose clicks go to the `onAction` of an element around it. */
export function actionButton(action, label, attributes = {}) {
  return element("button", { type: "button", class: "quiet", "data-action": action, ...attributes }, label);
}

/** Call `handlers[action](button)` for a click on an `actionButton` inside `parent`. */
export function onAction(parent, handlers) {
  parent.addEventListener("click", event => {
    const button = event.target.closest("[data-action]");
    // By the second click of a double-click, another button may be under the pointer.
    if (button && event.detail < 2 && button.ariaDisabled !== "true") handlers[button.dataset.action]?.(button);
  });
}

/**
 * Make the children of `parent`, from the index `start` on, equal to `wanted`.
 * Nodes that can stay do, and so they keep their focus, their selection and their place in a scroll.
 */
export function patchChildren(parent, wanted, start = 0) {
  let present = parent.childNodes[start];
  for (const node of wanted) {
    const next = present?.nextSibling;
    if (present) patch(present, node);
    else parent.append(node);
    present = next;
  }
  while (present) {
    const next = present.nextSibling;
    present.remove();
    present = next;
  }
}

function patch(present, wanted) {
  if (present.isEqualNode(wanted)) return;
  if (present.nodeName !== wanted.nodeName) {
    present.replaceWith(wanted);
  } else if (present instanceof Text) {
    if (wanted.data.startsWith(present.data)) present.appendData(wanted.data.slice(present.length));
    else present.data = wanted.data;
  } else {
    for (const name of present.getAttributeNames()) {
      if (!wanted.hasAttribute(name)) present.removeAttribute(name);
    }
    for (const { name, value } of wanted.attributes) present.setAttribute(name, value);
    patchChildren(present, [...wanted.childNodes]);
  }
}

/** Set an element's text only if it differs, since a screen reader repeats an alert at every change. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Have a screen reader say this. */
export function announce(text) {
  byId("announcer").replaceChildren(text);
}

export function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

/** Make Enter submit a text area's form. On a touch screen, whose keyboard has no Shift+Enter, it starts a line. */
export function submitOnEnter(textArea) {
  textArea.addEventListener("keydown", event => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari gives only the code.
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    if (isTouchScreen() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    textArea.form.requestSubmit();
  });
}
