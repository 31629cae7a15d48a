// Progressive enhancement: every view and form works without this script.
"use strict";
const REFRESH_MS = 10000;

// A link from `isolarm link` has its ticket in the fragment. Remove it from the address bar.
function signInFromLink() {
  if (!location.hash.startsWith("#key=")) return;
  const key = location.hash.slice("#key=".length);
  history.replaceState(null, "", location.pathname + location.search);
  const form = document.getElementById("signin");
  if (form) {
    form.elements.key.type = "hidden";  // otherwise the browser offers to save the ticket as a password
    form.elements.key.value = key;
    form.submit();
  }
}

function isInUse(main) {
  const edited = [...main.querySelectorAll("input")].some((field) => field.value !== field.defaultValue);
  const hasActiveControl = main.querySelector("input:focus, select:focus, option:checked:not([selected])");
  return edited || hasActiveControl || String(getSelection());
}

// Replace `old` with `updated`, preserving the open <details> and the keyboard focus.
function replaceElement(old, updated) {
  const focused = old.contains(document.activeElement) && document.activeElement;
  if (old.querySelector("details[open]")) updated.querySelector("details")?.setAttribute("open", "");
  old.replaceWith(updated);
  const getKey = (element) => element.href || element.ariaLabel || element.textContent;
  const counterpart = focused && [...updated.querySelectorAll(focused.tagName)].find((element) => getKey(element) === getKey(focused));
  if (counterpart) counterpart.focus({preventScroll: true});
}

let updatedAt = new Date();

async function refresh() {
  const main = document.querySelector("main[data-live]");
  if (!main || document.hidden) return;
  const banner = document.getElementById("stale");
  const response = await fetch(location.href, {signal: AbortSignal.timeout(REFRESH_MS)}).catch(() => null);
  if (!response?.ok) {
    const reason = response?.status === 401 ? "You are signed out" : "isolarm is not answering";
    banner.textContent = `${reason}. This is how things stood at ${updatedAt.toLocaleTimeString()}.`;
    banner.hidden = false;
    return;
  }
  const updated = new DOMParser().parseFromString(await response.text(), "text/html");
  banner.hidden = true;
  document.title = updated.title;
  document.querySelector("link[rel=icon]").href = updated.querySelector("link[rel=icon]").href;
  if (isInUse(main)) {
    replaceElement(main.querySelector(".page-header"), updated.querySelector(".page-header"));
  } else {
    replaceElement(main, updated.querySelector("main"));
    updatedAt = new Date();
  }
}

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (search && event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    search.select();
    search.focus();
  }
});
addEventListener("hashchange", signInFromLink);
document.addEventListener("visibilitychange", refresh);
setInterval(refresh, REFRESH_MS);
signInFromLink();
