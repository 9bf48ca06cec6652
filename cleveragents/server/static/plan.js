// A plan's page: its header, its overview and a tab for each view.

import { openGuidanceDialog, renderActionButtons, renderFlagList, renderPendingAction } from "./actions.js";
import { getJson, postJson } from "./api.js";
import { h, renderError, renderInlineCode, setChildren, showToast } from "./dom.js";
import { markCurrentPlan } from "./inbox.js";
import { createCommitsView } from "./views/commits.js";
import { createDecisionsView } from "./views/decisions.js";
import { createChangesView } from "./views/diff.js";
import { createComparisonView } from "./views/comparison.js";
import { createTraceView } from "./views/trace.js";
import {
  formatCost,
  formatCount,
  formatNumber,
  formatShortId,
  getPlanUrl,
  renderStatusPill,
  renderVerdicts,
} from "./format.js";

// Each view is `{element, update}`. A tab is hidden while `getCount` returns 0, unless it has `isPermanent`.
const TABS = {
  changes: {
    label: "Changes",
    createView: createChangesView,
    isPermanent: true,
    getCount: (page) => page.displayedChanges.files.length,
  },
  commits: { label: "Commits", createView: createCommitsView, isPermanent: true },
  decisions: { label: "Decisions", createView: createDecisionsView, isPermanent: true },
  trace: { label: "Trace", createView: createTraceView, isPermanent: true },
  subplans: {
    label: "Subplans",
    createView: (page) => createComparisonView(page, "subplans"),
    getCount: ({ plan }) => plan.subplans.length,
  },
  attempts: {
    label: "Attempts",
    createView: (page) => createComparisonView(page, "attempts"),
    getCount: ({ plan }) => (plan.rivals.length ? plan.rivals.length + 1 : 0),
  },
};
const draftsByPlan = new Map(); // unsent review comments, by plan id
addEventListener("beforeunload", (event) => {
  if ([...draftsByPlan.values()].some((drafts) => drafts.size)) event.preventDefault();
});

export class PlanPage {
  #abortController = new AbortController();
  #views = {};
  #renderedKeys = new Map();
  #loading = null;
  #isStale = false;
  #autoUpdateToken = Symbol(); // while set, new changes are displayed without confirmation

  plan = null;
  displayedChanges = null; // Apply sends their revision, so it can merge only what is displayed

  constructor(main, name) {
    this.name = name;
    this.signal = this.#abortController.signal;
    const header = h("header.plan-header");
    const [error, pendingAction, overviewPanel, updateNotice] = [h("div"), h("div"), h(".overview"), h("div")];
    const tabs = h("nav.tabs", { "aria-label": "Views" });
    const [stickyButtons, view, draftBar] = [h(".buttons"), h(".view"), h(".draft-bar")];
    const tabBar = h(".tab-bar", tabs, stickyButtons);
    this.parts = { header, error, pendingAction, overviewPanel, updateNotice, tabs, stickyButtons, view, draftBar };
    setChildren(main, h("article", header, error, pendingAction, overviewPanel, updateNotice, tabBar, view, draftBar));
    // Repeat the buttons in the tab bar when the header is scrolled out of view.
    const onIntersection = (entries) => tabBar.classList.toggle("stuck", !entries.at(-1).isIntersecting);
    new IntersectionObserver(onIntersection).observe(header);
    main.scrollTop = 0;
    if (!document.activeElement.matches("input")) main.focus({ preventScroll: true });
    this.refresh();
  }

  get path() {
    return `/plans/${this.plan?.id ?? this.name}`;
  }

  get isOpen() {
    return !["applied", "cancelled"].includes(this.plan.processing_state);
  }

  get drafts() {
    if (!draftsByPlan.has(this.plan.id)) draftsByPlan.set(this.plan.id, new Map());
    return draftsByPlan.get(this.plan.id);
  }

  close() {
    this.#abortController.abort();
  }

  showTab(tab) {
    this.tab = Object.hasOwn(TABS, tab) ? tab : null;
    if (this.plan) this.#renderTab();
  }

  handlePlanChanges(changedPlans) {
    const relatedIds = [this.plan?.id, ...(this.plan?.rivals ?? [])];
    if (!this.plan || changedPlans.some(({ id, parent }) => relatedIds.includes(id) || parent === this.plan.id))
      this.refresh();
  }

  async postAction(action, body, message, path = this.path) {
    try {
      await postJson(`${path}/${action}`, body);
      if (action !== "apply") this.#autoUpdateToken = Symbol();
      setChildren(this.parts.error);
      showToast(message);
    } finally {
      await this.refresh();
    }
  }

  showError(error) {
    setChildren(this.parts.error, renderError(error));
  }

  /** Reload the plan. Calls made during a load are coalesced into one more load. */
  refresh() {
    this.#isStale = true;
    return (this.#loading ??= (async () => {
      while (this.#isStale && !this.signal.aborted) {
        this.#isStale = false;
        await this.#loadPlan().catch((error) => this.showError(error));
      }
      this.#loading = null;
    })());
  }

  renderDraftBar() {
    const sendButton = h("button.primary", { onclick: () => openGuidanceDialog(this) }, "Send to the agent");
    const discardButton = h("button.quiet", { onclick: () => this.discardDrafts() }, "Discard");
    const { size } = this.drafts;
    setChildren(
      this.parts.draftBar,
      size && this.isOpen && [h("span", `${formatCount(size, "comment")} not sent yet`), discardButton, sendButton],
    );
  }

  discardDrafts() {
    this.drafts.clear();
    for (const { element } of Object.values(this.#views))
      element.querySelectorAll(".draft").forEach((draft) => draft.remove());
    this.renderDraftBar();
  }

  async #loadPlan() {
    const autoUpdateToken = this.#autoUpdateToken;
    const [plan, changes] = await Promise.all([getJson(this.path), getJson(`${this.path}/changes`)]);
    if (this.signal.aborted) return;
    if (plan.revision !== changes.revision && plan.processing_state !== "processing") this.#isStale = true;
    if (!this.plan) {
      setChildren(this.parts.error);
      markCurrentPlan(plan.id);
    }
    this.plan = plan;
    const hasSameFiles = JSON.stringify(changes.files) === JSON.stringify(this.displayedChanges?.files);
    if (hasSameFiles || autoUpdateToken || !this.isOpen) this.displayedChanges = changes;
    // Changes to a stopped plan were not requested on this page, and a reviewer could mistake them for reviewed code.
    const isStopped = !["queued", "processing"].includes(plan.processing_state) && plan.revision === changes.revision;
    if (isStopped && this.#autoUpdateToken === autoUpdateToken) this.#autoUpdateToken = null;
    this.#renderPage(this.displayedChanges !== changes);
  }

  #renderPage(hasNewChanges) {
    const { plan } = this;
    const showNewChanges = () => {
      this.#autoUpdateToken = Symbol();
      this.refresh();
    };
    const noticeContent = [
      h("span", "The code has changed since you opened this plan."),
      h("button", { onclick: showNewChanges }, "Show the new changes"),
    ];
    const state = [plan.processing_state, plan.needs, plan.reason, plan.question];
    this.#renderPart("header", [state, plan.title, plan.target, plan.changes.length > 0], () => renderHeader(this));
    this.#renderPart("stickyButtons", [state, plan.changes.length > 0], () => renderActionButtons(this));
    // `reason` can change while the question does not, and a new form would lose the typed text and the focus.
    this.#renderPart("pendingAction", plan.question ?? state, () => renderPendingAction(this));
    this.#renderPart(
      "overviewPanel",
      [plan.goal, plan.summary, plan.output, plan.checks, plan.flags, plan.usage, plan.guidance, plan.steps, state],
      () => renderOverview(this),
    );
    this.#renderPart(
      "updateNotice",
      hasNewChanges,
      () => hasNewChanges && h(".notice.active.inline", { role: "status" }, noticeContent),
    );
    this.#renderTab();
    this.renderDraftBar();
  }

  /** Render the part `name` only if `dependencies` changed, so that typed text and the focus survive an update. */
  #renderPart(name, dependencies, render) {
    const key = JSON.stringify(dependencies);
    if (this.#renderedKeys.get(name) !== key) setChildren(this.parts[name], render());
    this.#renderedKeys.set(name, key);
  }

  #renderTab() {
    this.defaultTab ??= this.displayedChanges.files.length ? "changes" : "trace";
    const activeTab = this.tab ?? this.defaultTab;
    const tabs = Object.entries(TABS)
      .map(([name, tab]) => ({ name, label: tab.label, total: tab.getCount?.(this), isPermanent: tab.isPermanent }))
      .filter((tab) => tab.isPermanent || tab.total);
    this.#renderPart("tabs", tabs, () =>
      tabs.map(({ name, label, total }) =>
        h(
          "a",
          { href: getPlanUrl(this.name, name), "data-tab": name },
          label,
          total && h("span.count", formatNumber(total)),
        ),
      ),
    );
    for (const tab of this.parts.tabs.children) tab.ariaCurrent = tab.dataset.tab === activeTab ? "page" : null;
    const view = (this.#views[activeTab] ??= TABS[activeTab].createView(this));
    if (!view.element.isConnected) setChildren(this.parts.view, view.element);
    Promise.resolve(view.update()).catch((error) => this.showError(error));
  }
}

function renderHeader(page) {
  const { plan } = page;
  const metadata = [
    renderStatusPill(plan),
    h("code", { title: plan.branch }, formatShortId(plan.id)),
    plan.target && h("span", "into ", h("code", plan.target)),
    h("span", plan.execution_actor),
    plan.parent && h("a", { href: getPlanUrl(plan.parent, "subplans") }, `A subplan of ${formatShortId(plan.parent)}`),
  ];
  return [
    h("a.back", { href: "#/" }, "← Plans"),
    h("div", h("h1", plan.title), h("p.metadata", metadata)),
    h(".buttons", renderActionButtons(page)),
  ];
}

function renderOverview(page) {
  const { plan } = page;
  const renderSection = (title, ...body) => h("section", h("h2", title), body);
  const renderText = (content) => h("p.text.scrollable", renderInlineCode(content));
  const renderList = (tag, items) =>
    h(
      tag,
      items.map((item) => h("li.text", renderInlineCode(item))),
    );
  const evidence =
    plan.evidence.length && h("details.muted", h("summary", "Evidence"), renderList("ul.scrollable", plan.evidence));
  const { input_tokens, output_tokens, cost_usd } = plan.usage;
  return [
    h(
      ".card",
      renderSection(
        "Goal",
        renderText(plan.goal.startsWith(`${plan.title}\n`) ? plan.goal.slice(plan.title.length).trim() : plan.goal),
      ),
      plan.guidance.length && renderSection("Guidance", renderList("ul.scrollable", plan.guidance)),
      plan.summary
        ? renderSection("Result", renderText(plan.summary), evidence)
        : plan.steps.length && renderSection("Strategy", renderList("ol.scrollable", plan.steps)),
      plan.output && renderSection("Output", h("pre", { tabindex: 0 }, JSON.stringify(plan.output, null, 2))),
    ),
    h(
      ".card",
      renderSection(
        "Verdicts",
        renderVerdicts(plan.checks),
        plan.needs === "review" && plan.changes.length && !plan.parent && renderMergePreview(page),
      ),
      plan.flags.length && h("section.warning", h("h2", "Flagged"), renderFlagList(plan.flags)),
      h(
        "section.cost",
        h("h2", "Cost"),
        h("b", formatCost(cost_usd)),
        h("span.muted", `${formatNumber(input_tokens)} tokens in, ${formatNumber(output_tokens)} out`),
      ),
    ),
  ];
}

function renderMergePreview(page) {
  const element = h("ul.verdicts", h("li.neutral", h("span.mark", "–"), h("span.muted", "Checking the merge…")));
  const showResult = (tone, mark, message) =>
    setChildren(element, h(`li.${tone}`, h("span.mark", { "aria-hidden": "true" }, mark), h("span", message)));
  getJson(`${page.path}/merge`).then(
    ({ obstacle, conflicts, into, target_moved }) => {
      const conflictPaths = conflicts.slice(0, 5).map(({ path }) => path);
      if (conflicts.length) showResult("failure", "✕", `Conflicts with ${into} in ${conflictPaths.join(", ")}`);
      else if (obstacle) showResult("warning", "!", obstacle);
      else showResult("success", "✓", `Merges cleanly into ${into}${target_moved ? ", which has moved" : ""}`);
    },
    (error) => showResult("warning", "!", error.message),
  );
  return element;
}
