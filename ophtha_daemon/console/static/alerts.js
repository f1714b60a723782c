// The urgent count, and the banners that stay at the top of the window.

const urgentBadge = document.getElementById("urgent-count");
const urgentAlert = document.getElementById("new-urgent");
const connectionAlert = document.getElementById("connection-lost");
const pageTitle = document.title;
let lastUpdate = new Date();
let announcedNumber = 0;

function setAlertVisible(alert, isVisible) {
  if (alert.hidden !== isVisible) return;
  alert.hidden = !isVisible;
  const prefix = [urgentAlert, connectionAlert].find(({ hidden }) => !hidden)?.dataset.title;
  document.title = prefix ? `${prefix} · ${pageTitle}` : pageTitle;
  dispatchEvent(new Event("resize")); // The exam page fits its images to the remaining height.
}

export function showConnectionStatus(isConnected) {
  if (isConnected) lastUpdate = new Date();
  else if (connectionAlert.hidden) {
    connectionAlert.querySelector("time").textContent = lastUpdate.toLocaleTimeString("en-GB", { timeStyle: "short" });
  }
  setAlertVisible(connectionAlert, !isConnected);
}

export function showUrgentStatus({ count, new_count: newCount, alert_number: alertNumber }, onDismiss) {
  if (urgentBadge) Object.assign(urgentBadge, { textContent: count, hidden: !count });
  const message = urgentAlert.querySelector("strong");
  const text = newCount === 1 ? "A new urgent exam needs review." : `${newCount} new urgent exams need review.`;
  // A screen reader announces each replacement of the text node, also if the text is the same.
  if (alertNumber > announcedNumber || text !== message.textContent) message.replaceChildren(text);
  announcedNumber = alertNumber;
  setAlertVisible(urgentAlert, newCount > 0);
  urgentAlert.querySelector("button").onclick = () => {
    setAlertVisible(urgentAlert, false);
    onDismiss();
  };
}
