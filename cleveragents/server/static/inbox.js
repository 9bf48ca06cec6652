// The list of plans, with those that need user action first.

import { subscribeToEvents } from "./api.js";
import { h, reconcileChildren, setChildren } from "./dom.js";
import {
  ACTION_PRIORITY,
  describeStatus,
  formatAge,
  formatCost,
  formatNumber,
  formatShortId,
  getPlanUrl,
} from "./format.js";

const INITIAL_ROW_LIMIT = 100; // per group
const filterInput = document.getElementById("filter");
const plans = new Map();
const rows = new Map();
const groups = [
  createGroup("Needs you", (plan) => plan.needs),
  createGroup("In progress", (plan) => ["queued", "processing"].includes(plan.processing_state)),
  createGroup("Done", () => true),
];
const emptyMessage = h("p.empty");
let currentPlanId = null;
let orderedPlanIds = [];

function createGroup(name, includesPlan) {
  const [total, list] = [h("span.count"), h("div")];
  const showMore = () => {
    group.rowLimit += 10 * INITIAL_ROW_LIMIT;
    renderInbox();
  };
  const moreButton = h("button.quiet.more", { onclick: showMore }, "Show more");
  const element = h("section", { "aria-label": name }, h("h2", name, total), list, moreButton);
  const group = { includesPlan, element, total, list, moreButton, rowLimit: INITIAL_ROW_LIMIT };
  return group;
}

/** Keep the inbox up to date until `signal` aborts. `onChange` receives the changed and removed plans. */
export function watchInbox(signal, onChange) {
  const onEvents = (events) => {
    for (const { event, data } of events) {
      if (event === "all") setChildren(document.getElementById("repo"), data.repo);
      for (const id of event === "all" ? [...plans.keys()] : data.gone) {
        plans.delete(id);
        rows.delete(id);
      }
      for (const plan of data.plans) plans.set(plan.id, plan);
    }
    const changedPlans = events.flatMap(({ data }) => data.plans);
    for (const plan of changedPlans) if (rows.has(plan.id)) renderRow(plan);
    renderInbox();
    onChange([...changedPlans, ...events.flatMap(({ data }) => data.gone ?? []).map((id) => ({ id }))]);
  };
  subscribeToEvents("/events", signal, onEvents, (error) => (document.getElementById("offline").hidden = !error));
}

export function markCurrentPlan(id) {
  rows.get(currentPlanId)?.removeAttribute("aria-current");
  currentPlanId = id;
  rows.get(currentPlanId)?.setAttribute("aria-current", "page");
  rows.get(currentPlanId)?.scrollIntoView({ block: "nearest" });
}

/** Return the id of the plan `offset` rows from the current one. */
export const getAdjacentPlanId = (offset) =>
  orderedPlanIds[Math.max(0, orderedPlanIds.indexOf(currentPlanId) + offset)];
export const listWaitingPlans = () => [...plans.values()].filter((plan) => plan.needs && isListedByDefault(plan));

// A subplan and its approvals are handled through its parent, but the parent does not forward its questions.
const isListedByDefault = (plan) => !plan.parent || plan.needs === "answer";

function renderInbox() {
  const terms = filterInput.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matchesFilter = (plan) => {
    const text = `${plan.title} ${plan.name} ${plan.id} ${describeStatus(plan)[0]}`.toLowerCase();
    return terms.every((word) => text.includes(word));
  };
  const listedPlans = [...plans.values()]
    .filter(terms.length ? matchesFilter : isListedByDefault)
    .sort((a, b) => ACTION_PRIORITY.indexOf(a.needs) - ACTION_PRIORITY.indexOf(b.needs) || (a.id < b.id ? 1 : -1));
  orderedPlanIds = [];
  for (const group of groups) {
    const groupPlans = listedPlans.filter((plan) => groups.find(({ includesPlan }) => includesPlan(plan)) === group);
    const visibleRows = groupPlans.slice(0, group.rowLimit).map((plan) => rows.get(plan.id) ?? renderRow(plan));
    reconcileChildren(group.list, visibleRows);
    setChildren(group.total, formatNumber(groupPlans.length));
    group.element.hidden = !groupPlans.length;
    group.moreButton.hidden = groupPlans.length === visibleRows.length;
    orderedPlanIds.push(...groupPlans.map((plan) => plan.id));
  }
  setChildren(emptyMessage, !listedPlans.length && (terms.length ? "No plan matches." : "No plans yet."));
  reconcileChildren(document.getElementById("groups"), [...groups.map(({ element }) => element), emptyMessage]);
  const waitingCount = listWaitingPlans().length;
  document.title = `${waitingCount ? `(${waitingCount}) ` : ""}${document.getElementById("repo").textContent}`;
}

function renderRow(plan) {
  if (!rows.has(plan.id)) {
    rows.set(plan.id, h("a.row", { href: getPlanUrl(plan.id), "aria-current": plan.id === currentPlanId && "page" }));
  }
  const [label, tone] = describeStatus(plan);
  const metadata = [
    plan.parent ? "subplan" : plan.rivals.length && "attempt",
    plan.checks.some((passed) => passed !== null) && `${plan.checks.filter(Boolean).length}/${plan.checks.length} ✓`,
    plan.cost_usd && formatCost(plan.cost_usd),
  ];
  return setChildren(
    rows.get(plan.id),
    h(`span.dot.${tone}`),
    h("span.title", plan.title),
    h(
      "span.metadata",
      h(`span.state.${tone}`, label),
      metadata.filter(Boolean).map((item) => h("span", item)),
      h(
        "time",
        { datetime: plan.created, title: `${formatShortId(plan.id)}, started ${plan.created}` },
        formatAge(plan.created),
      ),
    ),
  );
}

filterInput.addEventListener("input", renderInbox);
filterInput.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && orderedPlanIds.length) location.hash = getPlanUrl(orderedPlanIds[0]);
  if (event.key === "Enter" || event.key === "Escape") document.getElementById("plan").focus();
});
setInterval(
  () => document.querySelectorAll("time").forEach((time) => setChildren(time, formatAge(time.dateTime))),
  30000,
);
