// gr.Timer would show an error toast on every tick while the connection is down.
const MIN_INTERVAL_MS = 100, MAX_INTERVAL_MS = 1500, TIMEOUT_MS = 20000;
const OFFLINE_MESSAGE = "No connection to the server. Unless it was stopped, your session and render continue.";
const NO_COOKIE_MESSAGE = "This page requires a session cookie. Allow cookies and reload.";
const banner = element.querySelector("p");
let lastActivityTime = Date.now(), resumePolling = () => {};

// The polling interval grows with the time since the last user activity.
for (const name of ["click", "keyup", "uploading"]) document.addEventListener(name, () => {
    lastActivityTime = Date.now();
    setTimeout(resumePolling, MIN_INTERVAL_MS);
}, true);
async function pollRevision() {
    const response = await fetch("session/revision", {signal: AbortSignal.timeout(TIMEOUT_MS)}).catch(() => null);
    const revision = response?.ok ? await response.text().catch(() => null) : null;
    const error = revision ? "" : response?.status === 401 ? NO_COOKIE_MESSAGE : OFFLINE_MESSAGE;
    if (banner.textContent !== error) banner.textContent = error;
    if (revision && revision !== props.value.revision) trigger("stale");
    const interval = Math.min(MIN_INTERVAL_MS + (Date.now() - lastActivityTime) / 4, MAX_INTERVAL_MS);
    await new Promise(resolve => setTimeout(resumePolling = resolve, interval));
    pollRevision();
}
pollRevision();
