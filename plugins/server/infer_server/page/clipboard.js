// Copies text.

import { announce } from "./dom.js";

/** Copy the text, and say on the button whether that worked. */
export function copy(text, button) {
  // `navigator.clipboard` does not exist on plain HTTP, which is how a phone reaches a server at home.
  const provide = event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", provide);
  const outcome = document.execCommand("copy") ? "Copied" : "The browser did not allow copying";
  document.removeEventListener("copy", provide);

  button.textContent = outcome;
  announce(outcome);
  setTimeout(() => {
    if (button.textContent === outcome) button.textContent = "Copy";
  }, 2000);
}
