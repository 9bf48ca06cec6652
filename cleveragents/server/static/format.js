// Formatting of plan data for display.

import { h } from "./dom.js";

const REQUIRED_ACTION_LABELS = {
  approval: ["Needs approval", "warning"],
  answer: ["Has a question", "warning"],
  conflict: ["Has conflicts", "failure"],
  repair: ["Failed", "failure"],
  resume: ["Paused", "warning"],
  review: ["Ready to review", "success"],
};
const STATE_LABELS = {
  queued: ["Queued", "neutral"],
  processing: ["Running", "active"],
  applied: ["Applied", "done"],
  cancelled: ["Cancelled", "neutral"],
};
export const ACTION_PRIORITY = Object.keys(REQUIRED_ACTION_LABELS);

/** Return `[label, tone]` for the status of `plan`. The tone is a CSS class that sets the color. */
export function describeStatus(plan) {
  if (plan.interrupted) return ["Interrupted", "warning"];
  if (plan.reverted) return ["Reverted", "neutral"];
  return REQUIRED_ACTION_LABELS[plan.needs] ?? STATE_LABELS[plan.processing_state] ?? ["Complete", "neutral"];
}

export function renderStatusPill(plan) {
  const [label, tone] = describeStatus(plan);
  return h(`span.pill.${tone}`, label);
}

export const formatShortId = (id) => id.slice(-6).toLowerCase();
export const getPlanUrl = (id, tab = "") => `#/plans/${id}${tab && "/"}${tab}`;
export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
export const formatCost = (dollars) =>
  dollars === null ? "No known price" : `$${dollars.toFixed(dollars && dollars < 0.01 ? 4 : 2)}`;

export function formatAge(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60000);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes}m`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)}h` : `${Math.floor(minutes / 1440)}d`;
}

export function renderDiffstat(changes) {
  const formatSum = (key) => formatNumber(changes.reduce((total, change) => total + (change[key] ?? 0), 0));
  return h(
    "span.diffstat",
    h("span.additions", `+${formatSum("added")}`),
    " ",
    h("span.deletions", `−${formatSum("removed")}`),
  );
}

export function renderVerdicts(checks) {
  if (!checks.length) return h("p.muted", "No checks were set, so nothing has tested this.");
  return h("ul.verdicts", checks.map(renderVerdict));
}

function renderVerdict(check) {
  let [label, tone, mark] = check.passed ? ["passed", "success", "✓"] : ["failed", "failure", "✕"];
  if (check.passed === null) [label, tone, mark] = [check.stale ? "stale" : "not run", "neutral", "–"];
  if (check.skipped) [label, tone, mark] = ["not needed", "neutral", "–"];
  if (tone === "failure" && (check.mode !== "required" || check.waived)) tone = "warning";
  const notes = [
    check.mode !== "required" && check.mode,
    check.waived && "waived",
    check.passed === false && check.fails_on_base && "fails on the base too",
  ];
  return h(
    `li.${tone}`,
    h("span.mark", { "aria-hidden": "true" }, mark),
    h("span", h("code", check.name), check.message && h("small", check.message)),
    h("span.outcome", [label, ...notes].filter(Boolean).join(", ")),
  );
}
