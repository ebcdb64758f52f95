// Pages work without this. It adds live updates, and keeps what is typed through an error or a reload.

const BETWEEN_REFRESHES = 1500;
const TIME_TO_READ = 8000; // for so long, an error holds back the updates of the region that it is in
const TIME_TO_WONDER = 2000; // an action that takes longer says that it is still going
const TIME_TO_FORGET = 60000; // what an action brought about may have been undone since
const shown = new Map(); // each live region's id, and what the server last sent for it

const element = (tag, fields) => Object.assign(document.createElement(tag), fields);
const liveRegions = (page) => [...page.querySelectorAll("[id][data-live]")];

function inUse(region) {
  const selection = getSelection();
  const typed = (field) => field.type !== "hidden" && field.value !== field.defaultValue;
  return (
    region.querySelector("form[aria-busy], form [role=alert]:not([data-read]), details[open] form") ||
    document.querySelector("main :active") || // nothing may move from under a click
    region.querySelector(".records a:hover") ||
    [...region.querySelectorAll("input:not([type=checkbox], [type=radio]), textarea")].some(typed) ||
    (region.contains(document.activeElement) && document.activeElement.matches("input, textarea, select")) ||
    (!selection.isCollapsed && selection.containsNode(region, true))
  );
}

// The focus stays on a control only if it still does the same thing, so that Enter never acts on another version.
function purpose(control) {
  const sent = control.form ? [control.form.getAttribute("action"), ...new FormData(control.form)] : [];
  return JSON.stringify([control.tagName, control.getAttribute("href"), control.textContent.trim(), sent]);
}

function replace(region, fresh) {
  const focused = region.contains(document.activeElement) && purpose(document.activeElement);
  const name = (details) => details.id || details.querySelector("summary")?.textContent;
  const open = new Map([...region.querySelectorAll("details")].map((details) => [name(details), details.open]));
  for (const details of fresh.querySelectorAll("details")) details.open = open.get(name(details)) ?? details.open;
  region.className = fresh.className;
  region.hidden = fresh.hidden;
  region.replaceChildren(...fresh.childNodes);
  const controls = focused ? [...region.querySelectorAll("a, button, summary, [tabindex]")] : [];
  controls.find((control) => purpose(control) === focused)?.focus({ preventScroll: true });
}

async function refresh() {
  const reply = await fetch(location.href, { headers: { "Strop-Refresh": "1" }, signal: AbortSignal.timeout(15000) });
  if (!reply.ok) return reply.status === 401 ? "Signed out" : "Not live";
  for (const fresh of liveRegions(new DOMParser().parseFromString(await reply.text(), "text/html"))) {
    const region = document.getElementById(fresh.id);
    if (region && shown.get(fresh.id) !== fresh.outerHTML && !inUse(region)) {
      shown.set(fresh.id, fresh.outerHTML);
      replace(region, fresh);
    }
  }
  return "";
}

async function keepLive() {
  if (!document.hidden) {
    const trouble = await refresh().catch(() => "Reconnecting");
    const state = document.getElementById("link-state");
    if (state.textContent !== trouble) state.textContent = trouble;
  }
  setTimeout(keepLive, BETWEEN_REFRESHES);
}

async function send(form, button) {
  const reply = await fetch(button?.getAttribute("formaction") ?? form.getAttribute("action"), {
    method: "POST",
    headers: { Accept: "application/json" },
    body: new URLSearchParams(new FormData(form, button)),
  });
  return reply.json();
}

function notice(error) {
  const said = element("p", { className: "notice bad", role: "alert" });
  const pieces = error.split(/`([^`]+)`/);
  said.append(...pieces.map((text, place) => (place % 2 ? element("code", { textContent: text }) : text)));
  setTimeout(() => said.toggleAttribute("data-read"), TIME_TO_READ);
  return said;
}

// A draft is a text box's unsent text. It lasts as long as the tab, or until it is sent or discarded.
const BOXES = "form[method=post] textarea";
const unkept = new Set(); // the boxes whose text did not fit in the tab's storage
const draftKey = (box) => JSON.stringify([box.form.getAttribute("action"), box.form.elements.cycle?.value, box.name]);

function keepDraft(box) {
  sessionStorage.removeItem(draftKey(box));
  unkept.delete(box);
  if (box.value === box.defaultValue) return;
  const draft = { text: box.value, over: box.defaultValue, json: box.form.elements.as_json?.checked };
  try {
    sessionStorage.setItem(draftKey(box), JSON.stringify(draft));
  } catch {
    unkept.add(box);
  }
}

function dropDrafts(form) {
  for (const box of form.querySelectorAll("textarea")) {
    sessionStorage.removeItem(draftKey(box));
    unkept.delete(box);
  }
  form.querySelector(".draft")?.remove();
}

function restoreDrafts(form) {
  let said = "";
  for (const box of form.querySelectorAll("textarea")) {
    const draft = JSON.parse(sessionStorage.getItem(draftKey(box)));
    if (!draft || draft.text === box.defaultValue) continue;
    box.value = draft.text;
    if (box.name === "expected") form.elements.as_json.checked = draft.json;
    box.closest("details")?.setAttribute("open", "");
    if (draft.over !== box.defaultValue) said = "Your unsent text is back, but the saved text has changed since. Discard yours to see it. ";
    said ||= "Your unsent text is back. ";
  }
  if (!said) return;
  const restored = element("p", { className: "notice info draft", role: "status", textContent: said });
  restored.append(element("button", { type: "reset", textContent: "Discard it" }));
  form.prepend(restored);
}

document.addEventListener("input", ({ target }) => {
  const box = target.name === "as_json" ? target.form.elements.expected : target;
  if (box.matches(BOXES)) keepDraft(box);
});
document.addEventListener("reset", ({ target }) => dropDrafts(target));
document.addEventListener("click", ({ target }) => target.matches("[data-discard]") && dropDrafts(target.closest("form")));
addEventListener("beforeunload", (event) => unkept.size && event.preventDefault());

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (form.hasAttribute("aria-busy")) return;
  form.setAttribute("aria-busy", "true");
  form.querySelector("[role=alert]")?.remove();
  const waiting = element("p", { className: "notice info", role: "status", textContent: "Sent, and waiting for the answer…" });
  const timer = setTimeout(() => form.append(waiting), TIME_TO_WONDER);
  const { go, error = "Strop does not answer. Try again." } = await send(form, event.submitter).catch(() => ({}));
  clearTimeout(timer);
  waiting.remove();
  if (go) {
    dropDrafts(form);
    if (form.getAttribute("action") === "/logout") sessionStorage.clear();
    const samePage = go.split("#")[0] === location.pathname + location.search;
    if (samePage) form.reset();
    if (samePage) scrollTo(0, 0); // a reload keeps the position, and the banner is at the top
    return samePage ? location.reload() : location.assign(go);
  }
  form.removeAttribute("aria-busy");
  form.appendChild(notice(error)).scrollIntoView({ block: "nearest" });
});

// A key that is held down must not rate what nobody has read. Shift is let through for digits, which may need it.
document.addEventListener("keydown", (event) => {
  const { key = "", target, shiftKey } = event;
  if (event.repeat || event.isComposing || event.ctrlKey || event.altKey || event.metaKey) return;
  const controls = [...document.querySelectorAll("[aria-keyshortcuts]")];
  if (target.matches("input, textarea, select")) {
    // A checkbox counts too: Tab stops on one between two text boxes, and the comment that follows must rate nothing.
    if (key === "Escape" && controls.length) target.blur();
    return;
  }
  const control = controls.find((each) => each.getAttribute("aria-keyshortcuts") === (shiftKey ? key : key.toLowerCase()));
  if (!control || document.querySelector("form[aria-busy]")) return;
  event.preventDefault();
  if (!control.matches("summary")) return control.click();
  control.parentElement.open = true;
  control.parentElement.querySelector("textarea").focus();
  control.closest("form").scrollIntoView({ block: "nearest" });
});

addEventListener("pageshow", () => document.querySelector("form[aria-busy]")?.removeAttribute("aria-busy"));

// In the queue a long conversation opens at the turn to be rated, and takes the focus so that the arrow keys scroll it.
const talk = document.querySelector(".queue .talk");
if (talk && talk.scrollHeight > talk.clientHeight) {
  talk.scrollTop = document.getElementById("this-turn").offsetTop - talk.clientHeight / 8;
  talk.focus({ preventScroll: true });
}

setTimeout(() => document.getElementById("done")?.remove(), TIME_TO_FORGET);

for (const region of liveRegions(document)) shown.set(region.id, region.outerHTML);
for (const form of document.querySelectorAll("form[method=post]")) restoreDrafts(form);
if (shown.size) setTimeout(keepLive, BETWEEN_REFRESHES);
