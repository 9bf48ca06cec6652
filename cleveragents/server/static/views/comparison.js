// The Subplans and Attempts tabs: related plans in columns, for comparison.

import { getJson } from "../api.js";
import { h, reconcileChildren, renderError, renderInlineCode, runWhenNearViewport, setChildren } from "../dom.js";
import {
  formatCost,
  formatCount,
  formatShortId,
  getPlanUrl,
  renderDiffstat,
  renderStatusPill,
  renderVerdicts,
} from "../format.js";
import { createFileList } from "./diff.js";

/** Create the view of the related plans of `page`. `kind` is "subplans" or "attempts". */
export function createComparisonView(page, kind) {
  const [element, columnCache] = [h(".comparison"), new Map()];
  async function update() {
    const plans = await getJson(`${page.path}/${kind}`);
    const columns = plans.map((plan, rank) => {
      const outcome = page.plan.subplans.find(({ id }) => id === plan.id)?.outcome;
      const label =
        kind === "attempts" ? rank === 0 && plan.processing_state !== "processing" && "ranked first" : outcome;
      const key = JSON.stringify([plan, label]);
      if (!columnCache.has(key)) columnCache.set(key, renderColumn(plan, label, plan.id === page.plan.id));
      return columnCache.get(key);
    });
    reconcileChildren(element, columns.length ? columns : [h("p.empty", `This plan has no ${kind}.`)]);
  }
  return { element, update };
}

function renderColumn(plan, label, isCurrent) {
  const list = createFileList(null);
  const summaryCard = h(
    `.card.${isCurrent ? "current" : ""}`,
    h(
      "section",
      h("h3", h("a", { href: getPlanUrl(plan.id) }, plan.title)),
      h(
        "p.metadata",
        renderStatusPill(plan),
        label && h("span.pill.done", label),
        h("code", formatShortId(plan.id)),
        h("span", plan.execution_actor),
      ),
    ),
    h(
      "section",
      renderVerdicts(plan.checks),
      plan.flags.length && h("p.flagged", formatCount(plan.flags.length, "flag")),
    ),
    h("section", h("p.text.scrollable", renderInlineCode(plan.summary || plan.reason))),
    h(
      "section.cost",
      h("b", formatCost(plan.usage.cost_usd)),
      h("span.muted", formatCount(plan.changes.length, "file")),
      renderDiffstat(plan.changes),
    ),
  );
  const element = h("section.column", summaryCard, list.element);
  const loadFiles = async () => list.showFiles((await getJson(`/plans/${plan.id}/changes`)).files);
  runWhenNearViewport(element, () => loadFiles().catch((error) => setChildren(list.element, renderError(error))));
  return element;
}
