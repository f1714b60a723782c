// Locks the page after the idle timeout, without depending on the server, and polls for urgent exams.

import { showConnectionStatus, showUrgentStatus } from "./alerts.js";

const POLL_INTERVAL_MS = 30_000;
const REQUEST_TIMEOUT_MS = 10_000;
const ACTIVITY_KEY = "last-activity";
const IDLE_HEADERS = { "X-Idle": "1" };
const INPUT_EVENTS = ["keydown", "pointerdown", "click", "wheel"];

const { timeoutSeconds, pollUrl, signInUrl } = document.body.dataset;
const csrfToken = document.querySelector("meta[name=csrf-token]").content;
const lockNotice = document.getElementById("lock-notice").content;

// Times are from Date.now(), because timers and performance.now() stop while the computer sleeps.
let lastActivityAt = Date.now();
let lastReportAt = lastActivityAt;
let hasUnreportedInput = false;
let isLocked = false;
let isPolling = false;

/** Resolves to the response, or to null after a network error or a timeout. */
function sendRequest(url, options) {
  return fetch(url, { ...options, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }).catch(() => null);
}

const sendPost = (url) => sendRequest(url, { method: "POST", headers: { "X-CSRF-Token": csrfToken } });

/** Merges `timestamp` with the other tabs' last activity. A clock that was set back yields the current time. */
function updateLastActivity(timestamp) {
  const storedAt = Number(localStorage?.getItem(ACTIVITY_KEY)) || 0;
  lastActivityAt = Math.min(Date.now(), Math.max(timestamp, storedAt));
  if (lastActivityAt !== storedAt) localStorage?.setItem(ACTIVITY_KEY, lastActivityAt);
}

function hasTimedOut() {
  updateLastActivity(lastActivityAt);
  return Date.now() - lastActivityAt >= timeoutSeconds * 1000;
}

function removeContent() {
  isLocked = true;
  document.body.replaceChildren(lockNotice);
}

function checkTimeout() {
  if (isLocked || !hasTimedOut()) return;
  removeContent();
  document.querySelector("a").focus();
  leaveLockNotice();
}

/** The lock notice stays while the server is unavailable. */
async function leaveLockNotice() {
  if (hasTimedOut()) {
    if ((await sendPost("/lock"))?.status < 500) location.replace(signInUrl);
  } else if ((await sendRequest(pollUrl, { headers: IDLE_HEADERS }))?.status < 500) {
    location.reload(); // Another tab has signed in since, or the page is back from the back/forward cache.
  }
}

/** A request with X-Idle does not extend the sign-in. Input from before a sleep is not reported. */
async function pollServer() {
  checkTimeout();
  if (isLocked || isPolling) return;
  const hasRecentInput = hasUnreportedInput && Date.now() - lastActivityAt < 2 * POLL_INTERVAL_MS;
  if (hasRecentInput) lastReportAt = Date.now();
  hasUnreportedInput = false;
  isPolling = true;
  const response = await sendRequest(pollUrl, { headers: hasRecentInput ? {} : IDLE_HEADERS });
  const status = response?.ok ? await response.json().catch(() => null) : null;
  isPolling = false;
  if (isLocked) return;
  if (response?.status === 401) {
    removeContent();
    return location.replace(signInUrl);
  }
  showConnectionStatus(Boolean(status));
  if (status) showUrgentStatus(status, () => sendPost(`/urgent/dismiss?alert_number=${status.alert_number}`));
}

function handleInput(event) {
  checkTimeout(); // The first input after a sleep can precede the next timer.
  if (isLocked) return;
  updateLastActivity(Date.now());
  hasUnreportedInput = true;
  // The sign-in could expire on the server before the next scheduled poll.
  if (Date.now() - lastReportAt > POLL_INTERVAL_MS) pollServer();
}

const refreshStatus = () => (isLocked ? leaveLockNotice() : pollServer());

for (const eventType of INPUT_EVENTS) addEventListener(eventType, handleInput, { capture: true, passive: true });
// After locking, the page's own handlers would act on removed elements, or ask for confirmation before leaving.
for (const eventType of ["keydown", "resize", "beforeunload"]) {
  addEventListener(eventType, (event) => isLocked && event.stopImmediatePropagation(), { capture: true });
}
document.addEventListener("visibilitychange", () => document.hidden || refreshStatus());
addEventListener("online", refreshStatus);
// A page in the back/forward cache holds no patient data. console.js reloads it when it is restored.
addEventListener("pagehide", (event) => event.persisted && !isLocked && removeContent());
setInterval(checkTimeout, 1000);
setInterval(refreshStatus, POLL_INTERVAL_MS);
pollServer();
