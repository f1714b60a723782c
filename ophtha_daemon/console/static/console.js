// Behaviour shared by all pages. The key "x" clicks or focuses the element with data-key="x".

import { fitTables } from "./tables.js";

const confirmationDialog = document.getElementById("confirmation");
const shortcutDialog = document.getElementById("keys");
document.getElementById("show-keys")?.addEventListener("click", () => shortcutDialog.showModal());

const TEXT_INPUT_SELECTOR = "textarea, select, input:not([type=radio], [type=checkbox], [type=range])";

function moveRowFocus(offset) {
  const rows = [...document.querySelectorAll("a[data-row]")];
  const index = rows.indexOf(document.activeElement);
  rows[index < 0 ? 0 : index + offset]?.focus();
  return rows.length > 0;
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
  if (shortcutDialog?.open || confirmationDialog?.open) return;
  if (event.target.matches(TEXT_INPUT_SELECTOR)) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const offset = { j: 1, ArrowDown: 1, k: -1, ArrowUp: -1 }[key];
  const target = document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (offset && moveRowFocus(offset)) {
    event.preventDefault();
  } else if (target) {
    event.preventDefault();
    target.matches(TEXT_INPUT_SELECTOR) ? target.focus() : target.click();
  }
});

document.addEventListener("change", (event) => {
  if (event.target.matches("[data-applies]")) event.target.form.requestSubmit();
});

// A native confirm() would suspend the timer of the idle lock.
let pendingSubmitter = null;

document.addEventListener("submit", (event) => {
  const prompt = event.submitter?.dataset.confirm;
  if (!prompt || confirmationDialog.open) return;
  event.preventDefault();
  pendingSubmitter = event.submitter;
  confirmationDialog.querySelector("p").textContent = prompt;
  confirmationDialog.showModal();
});

document.getElementById("confirm-action")?.addEventListener("click", (event) => {
  if (event.detail > 1) return; // The second click of a double click that opened the dialog.
  pendingSubmitter.form.requestSubmit(pendingSubmitter);
  confirmationDialog.close();
});

// A click anywhere in a row follows its link, unless text is selected.
document.addEventListener("click", (event) => {
  if (event.target.closest("a, button") || !getSelection().isCollapsed) return;
  event.target.closest("tr")?.querySelector("a[data-row]")?.click();
});

// A shadow root's stylesheets can load after this script has run.
const reportRoot = document.getElementById("report")?.shadowRoot;
if (reportRoot) addEventListener("load", () => fitTables(reportRoot));
fitTables(document);

// Reload pages restored from the back/forward cache, so that the server checks the sign-in again.
addEventListener("pageshow", (event) => event.persisted && location.reload());
