// The entry point: authentication, routing, the theme and keyboard shortcuts.

import { openNewPlanDialog } from "./actions.js";
import { authEvents, getJson, postJson, setToken } from "./api.js";
import { createField, createForm, h, openDialog, renderInlineCode, setChildren } from "./dom.js";
import { getAdjacentPlanId, listWaitingPlans, markCurrentPlan, watchInbox } from "./inbox.js";
import { PlanPage } from "./plan.js";
import { focusAdjacentFile } from "./views/diff.js";
import { formatCount, getPlanUrl } from "./format.js";

const main = document.getElementById("plan");
const SHORTCUTS = [
  [["j", "k"], "Next and previous plan", (key) => openPlan(getAdjacentPlanId(key === "j" ? 1 : -1))],
  [["/"], "Filter the plans", focusFilter],
  [["1", "2", "3", "4", "5", "6"], "Select a tab", (key) => main.querySelectorAll(".tabs a")[key - 1]?.click()],
  [["n", "p"], "Next and previous file", (key) => focusAdjacentFile(key === "n" ? 1 : -1)],
  [["↓", "↑"], "Next and previous line"],
  [["c"], "Comment on the line"],
  [["a"], "Apply, or focus Approve", activateControl],
  [["g"], "Send guidance", activateControl],
  [["x"], "Cancel the plan", activateControl],
  [["s"], "Start a new plan", openNewPlanDialog],
  [["Ctrl Enter"], "Submit the form"],
  [["t"], "Toggle light and dark", toggleTheme],
  [["?"], "Show these shortcuts", showShortcuts],
];
let session = null; // an AbortController, aborted when the token is rejected
let page = null;

function openPlan(id) {
  if (id) location.hash = getPlanUrl(id);
}

function focusFilter() {
  const filter = document.getElementById("filter");
  if (!filter.checkVisibility()) {
    location.hash = "#/"; // a narrow window shows either the plan or the inbox
    handleRoute();
  }
  filter.focus();
}

/** Activate the control for `key`. A single key press only opens a dialog or moves the focus; it never submits. */
function activateControl(key) {
  const control = main.querySelector(`[data-key="${key}"]`);
  if (control?.type === "button") control.click();
  else control?.focus();
}

function handleRoute() {
  if (location.hash.startsWith("#code=")) return startSession();
  if (!session) return;
  const [, id, tab] = location.hash.match(/^#\/plans\/([\w-]+)(?:\/(\w+))?$/) ?? [];
  if (page?.name !== id) {
    page?.close();
    page = id ? new PlanPage(main, id) : null;
  }
  document.body.classList.toggle("plan-open", Boolean(page));
  markCurrentPlan(id);
  if (page) page.showTab(tab);
  else renderWelcome();
}

function renderWelcome() {
  const waitingCount = listWaitingPlans().length;
  const title = waitingCount
    ? `${formatCount(waitingCount, "plan")} ${waitingCount === 1 ? "needs" : "need"} you`
    : "Nothing needs you";
  const hint = waitingCount
    ? ["Press ", h("kbd", "j"), " to open the first, or ", h("kbd", "?"), " for all shortcuts."]
    : renderInlineCode('Start a plan with New plan, or with `cleveragents run "GOAL"`.');
  setChildren(main, h(".welcome", h("h1", title), h("p", hint)));
}

async function startSession() {
  if (location.hash.startsWith("#code=")) {
    const code = location.hash.slice("#code=".length);
    history.replaceState(null, "", "/");
    // Ignore an already redeemed code: this browser may have redeemed it, and then still has the token.
    await postJson("/session", { code }).then(
      ({ token }) => setToken(token),
      () => {},
    );
  }
  endSession();
  session = new AbortController();
  document.body.classList.remove("signed-out");
  watchInbox(session.signal, (changedPlans) => (page ? page.handlePlanChanges(changedPlans) : renderWelcome()));
  if (location.hash) handleRoute();
}

function endSession() {
  session?.abort();
  page?.close();
  session = page = null;
}

function promptForToken() {
  if (!session) return;
  endSession();
  document.body.classList.add("signed-out");
  const submit = async ({ token }) => {
    setToken(token.trim());
    await getJson("/openapi.json");
    startSession();
  };
  const input = h("input", { name: "token", type: "password", required: true, autocomplete: "off", pattern: "[ -~]+" });
  const text = h("p", renderInlineCode("Paste the token that `cleveragents serve` printed."));
  setChildren(
    main,
    createForm(
      ".welcome",
      submit,
      h("h1", "Sign in"),
      text,
      createField("Token", input),
      h("button.primary", "Sign in"),
    ),
  );
  input.focus();
}

function toggleTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
}

function showShortcuts() {
  const renderKeys = (keys) =>
    keys.length > 2 ? [h("kbd", keys[0]), "–", h("kbd", keys.at(-1))] : keys.map((key) => h("kbd", key));
  const entries = SHORTCUTS.map(([keys, text]) => [h("dt", renderKeys(keys)), h("dd", text)]);
  openDialog({ title: "Keyboard shortcuts" }, h("dl.shortcuts", entries));
}

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input, textarea") || document.querySelector("dialog[open]");
  const action = SHORTCUTS.find(([keys]) => keys.includes(event.key))?.[2];
  if (!action || !session || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action(event.key);
});
document.getElementById("theme").addEventListener("click", toggleTheme);
document.getElementById("help").addEventListener("click", showShortcuts);
document.getElementById("new").addEventListener("click", openNewPlanDialog);
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
authEvents.addEventListener("unauthorized", promptForToken);
addEventListener("hashchange", handleRoute);
startSession();
