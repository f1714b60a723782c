// The exam page: the active eye, key bindings and review submission.

import { readErrorMessage, NETWORK_ERROR_MESSAGE } from "./exam-images.js";
import { ReviewForm } from "./exam-review.js";
import { Viewer } from "./exam-viewer.js";

const GAP_PIXELS = 7;
const PAN_PIXELS = 60;
const ZOOM_STEP = 1.5;
const RANGE_HINT = "Go to the other end. F marks the range, N unmarks it, Esc cancels.";

const page = document.getElementById("exam");
const { exam, account, next: nextUrl } = page.dataset;
const hasFrameSequences = "frameSequences" in page.dataset;
const message = document.getElementById("message");
const saveButton = document.getElementById("save");

const eyes = [...page.querySelectorAll(".eye[data-content]")].map((section) => {
  const content = JSON.parse(section.dataset.content);
  const viewer = new Viewer(section, content, page.dataset);
  const draftKey = `draft/${account}/${exam}/${content.side}`;
  const review = section.querySelector(".choices") && new ReviewForm(section, content, viewer, draftKey);
  return { ...content, eyeKey: content.side, section, viewer, review };
});
let activeEye = eyes[0];
let isLeaving = false;

function activateEye(eye) {
  if (!eye) return;
  if (eye !== activeEye && activeEye.viewer.isEnlarged) {
    activeEye.viewer.setEnlarged(false);
    eye.viewer.setEnlarged(true);
  }
  activeEye = eye;
  for (const other of eyes) other.section.classList.toggle("active", other === eye);
}

function scrollToEye(eye) {
  activateEye(eye);
  eye?.section.querySelector(".viewport").scrollIntoView({ block: "nearest" });
}

function showMessage(text, buttonText, onClick) {
  message.textContent = text;
  if (!buttonText) return;
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: buttonText });
  button.addEventListener("click", onClick);
  message.append(" ", button);
}

function leavePage(navigate) {
  isLeaving = true;
  navigate();
}

// Saving

const listUnsavedEyes = () => eyes.filter((eye) => eye.review?.isUnsaved);
let warnedEye = null;

/** Returns true if the reviews can be saved; otherwise shows the reason. */
function validateReviews() {
  const reportError = (eye, text) => {
    scrollToEye(eye);
    showMessage(`${eye.name}: ${text}`);
    return false;
  };
  const eyeWithOpenRange = eyes.find((eye) => eye.viewer.rangeStart !== null);
  if (eyeWithOpenRange) return reportError(eyeWithOpenRange, "end the range with F or N, or cancel it with Esc.");
  const eyeWithoutOutcome = listUnsavedEyes().length ? listUnsavedEyes().find((eye) => !eye.review.outcome) : activeEye;
  if (eyeWithoutOutcome) return reportError(eyeWithoutOutcome, "choose a diagnosis first.");
  // If no eye needs a review, the exam was sampled at random and all eyes are labelled again.
  const eyesToLabel = eyes.filter((eye) => (eyes.some((other) => other.needsReview) ? eye.needsReview : eye.review));
  const unlabelledEye = nextUrl && eyesToLabel.find((eye) => !eye.review.outcome);
  if (!unlabelledEye || unlabelledEye === warnedEye) return true;
  warnedEye = unlabelledEye;
  return reportError(unlabelledEye, "it has no label yet. Choose one, or save again to go on without it.");
}

async function saveReviews() {
  if (saveButton.disabled || !validateReviews()) return;
  saveButton.disabled = true;
  const response = await fetch(`/exams/${exam}/review`, {
    method: "POST",
    headers: {
      "Content-Type": "application/json",
      "X-CSRF-Token": document.querySelector("meta[name=csrf-token]").content,
    },
    body: JSON.stringify({ eyes: listUnsavedEyes().map((eye) => eye.review) }),
  }).catch(() => null);
  if (response?.ok) {
    for (const eye of eyes) eye.review?.deleteDraft();
    return leavePage(() => (nextUrl ? location.assign(nextUrl) : location.reload()));
  }
  saveButton.disabled = false;
  const errorMessage = response ? await readErrorMessage(response) : NETWORK_ERROR_MESSAGE;
  const needsReload = [401, 403, 409].includes(response?.status);
  showMessage(errorMessage, needsReload && "Reload, keeping my work", () => leavePage(() => location.reload()));
}

function showRestoredDrafts() {
  const restoredEyes = eyes.filter((eye) => eye.review?.restoredState);
  if (!restoredEyes.length) return;
  const outdated = restoredEyes.find((eye) => eye.review.restoredState === "outdated");
  const text = outdated
    ? `${outdated.name}: its images or review have changed. Your marks and note are kept; look, and choose again.`
    : "Your unsaved work on this exam is back. It is not saved yet.";
  activateEye(outdated);
  showMessage(text, "Discard it", () => restoredEyes.forEach((eye) => eye.review.discardChanges()));
}

// Button and key actions

const makeFrameAction = (action) => (eye) => hasFrameSequences && eye.review && action(eye.review);
const actions = {
  mark: makeFrameAction((review) => review.markFrames(true)),
  unmark: makeFrameAction((review) => review.markFrames(false)),
  range: makeFrameAction((review) => {
    review.toggleRange();
    showMessage(review.viewer.rangeStart === null ? "" : RANGE_HINT);
  }),
  undo: makeFrameAction((review) => review.undoMarking()),
  clearMarks: makeFrameAction((review) => review.clearMarks()),
  agree: ({ review }) => review?.confirmResult(),
  heatMap: ({ viewer }) => page.dataset.revision && viewer.toggleHeatMap(),
  outlines: ({ viewer }) => viewer.toggleOutlines(),
  redFree: ({ viewer }) => viewer.toggleRedFree(),
  enlarge: ({ viewer }) => viewer.setEnlarged(!viewer.isEnlarged),
  zoomIn: ({ viewer }) => viewer.viewport.zoomBy(ZOOM_STEP),
  zoomOut: ({ viewer }) => viewer.viewport.zoomBy(1 / ZOOM_STEP),
};

const keyBindings = {
  r: () => scrollToEye(eyes.find((eye) => eye.eyeKey === "R")),
  l: () => scrollToEye(eyes.find((eye) => eye.eyeKey === "L")),
  o: () => {
    const others = eyes.filter((eye) => !["R", "L"].includes(eye.eyeKey));
    scrollToEye(others[(others.indexOf(activeEye) + 1) % others.length]);
  },
  v: ({ viewer }) => viewer.openNextStack(),
  ArrowRight: ({ viewer }) => viewer.stepFrames(1),
  ArrowLeft: ({ viewer }) => viewer.stepFrames(-1),
  j: ({ viewer }) => viewer.jumpToFlag(1),
  k: ({ viewer }) => viewer.jumpToFlag(-1),
  "+": actions.zoomIn,
  "=": actions.zoomIn,
  "-": actions.zoomOut,
  0: ({ viewer }) => viewer.viewport.zoomBy(0),
  s: actions.heatMap,
  d: actions.outlines,
  g: actions.redFree,
  e: actions.enlarge,
  a: actions.agree,
  f: actions.mark,
  n: actions.unmark,
  z: actions.undo,
  t: ({ review }) => review?.note.focus(),
  Escape: (eye) => (eye.viewer.rangeStart === null ? eye.viewer.setEnlarged(false) : actions.range(eye)),
  Enter: saveReviews,
};
if (hasFrameSequences) keyBindings[" "] = actions.range;
for (const key of "1234u") keyBindings[key] = ({ review }) => review?.selectChoice(`[data-choice="${key}"]`);

// For a single-frame stack these keys scroll the page.
const FRAME_STEPS = { PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity };
const PAN_DIRECTIONS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

function findKeyAction(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return null;
  if (key === "Enter" && event.repeat) return null;
  if (target.matches(".note")) return key === "Enter" && !event.isComposing ? saveReviews : null;
  if (target.matches("a, button, summary, [type=radio]") && key === " ") return null;
  if (target.matches("a, button, summary") && key === "Enter") return null;
  const { viewer } = activeEye;
  const panPixels = event.shiftKey && PAN_DIRECTIONS[key]?.map((sign) => sign * PAN_PIXELS);
  if (panPixels) return () => viewer.viewport.panBy(...panPixels);
  if (key in FRAME_STEPS && viewer.stack.frames.length > 1) return () => viewer.stepFrames(FRAME_STEPS[key]);
  return keyBindings[key.length === 1 ? key.toLowerCase() : key];
}

document.addEventListener("keydown", (event) => {
  const action = !isLeaving && findKeyAction(event);
  if (!action) return;
  event.preventDefault();
  if (!saveButton.disabled) action(activeEye);
});

for (const eye of eyes) {
  for (const eventType of ["pointerdown", "focusin"]) eye.section.addEventListener(eventType, () => activateEye(eye));
  eye.section.addEventListener("wheel", (event) => event.defaultPrevented && activateEye(eye));
  eye.section.addEventListener("click", (event) => {
    actions[event.target.closest("[data-action]")?.dataset.action]?.(eye);
    // Remove the focus after a mouse click, so that Enter and the arrow keys reach the key bindings.
    if (event.detail) event.target.closest("button, [type=radio]")?.blur();
  });
}
page.addEventListener("review-changed", () => showMessage(""));
saveButton.addEventListener("click", saveReviews);
saveButton.hidden = !eyes.some((eye) => eye.review);
addEventListener("beforeunload", (event) => {
  if (listUnsavedEyes().length && !isLeaving) event.preventDefault();
});

/** Sizes the viewer so that the result, the choices and the save button stay in the window. */
function fitToWindow() {
  const { section } = eyes[0];
  const { top, bottom } = section.querySelector(".result").getBoundingClientRect();
  const choicesHeight = section.querySelector(".choices")?.offsetHeight ?? 0;
  const usedHeight = scrollY + (section.matches(".wide") ? top : bottom + choicesHeight + 2 * GAP_PIXELS);
  const barHeight = page.querySelector(".action-bar").offsetHeight + GAP_PIXELS;
  page.style.setProperty("--viewer-height", `${innerHeight - usedHeight - barHeight}px`);
}
addEventListener("resize", fitToWindow);
fitToWindow();

activateEye(eyes.find((eye) => eye.needsReview) ?? activeEye);
showRestoredDrafts();
page.dataset.ready = "";
