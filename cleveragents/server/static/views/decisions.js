// The Decisions tab: the decision tree and the correction dialog.

import { getJson } from "../api.js";
import { createChoice, createField, h, openDialog, renderError, renderInlineCode, setChildren } from "../dom.js";
import { formatCount } from "../format.js";

export function createDecisionsView(page) {
  const tree = h("div");
  const supersededToggle = createChoice({ type: "checkbox", onchange: update }, "Show corrected decisions");
  let renderedKey;
  async function update() {
    const decisions = await getJson(`${page.path}/decisions`, { superseded: true });
    const visibleDecisions = decisions.filter(
      (decision) => supersededToggle.firstChild.checked || !decision.superseded,
    );
    supersededToggle.hidden = !decisions.some((decision) => decision.superseded);
    const key = JSON.stringify([visibleDecisions, page.isOpen]);
    if (key === renderedKey) return;
    renderedKey = key;
    const roots = visibleDecisions.filter(({ parent }) => !visibleDecisions.some(({ id }) => id === parent));
    setChildren(tree, roots.length ? renderTree(page, roots, visibleDecisions) : h("p.empty", "No decisions yet."));
  }
  return { element: h("div", supersededToggle, tree), update };
}

function renderTree(page, decisions, allDecisions) {
  const renderItem = (decision) => {
    const children = allDecisions.filter(({ parent }) => parent === decision.id);
    return h("li", renderDecision(page, decision), children.length && renderTree(page, children, allDecisions));
  };
  return h("ul.tree", decisions.map(renderItem));
}

function renderDecision(page, decision) {
  const { id, type, question, chosen, alternatives, rationale, confidence, superseded } = decision;
  const confidencePill =
    confidence !== null &&
    h(`span.pill.${confidence < 0.7 ? "warning" : "neutral"}`, `${Math.round(confidence * 100)}% confidence`);
  const label = { "aria-label": `Correct decision ${id}`, onclick: () => openCorrectionDialog(page, decision) };
  return h(
    `.decision.card.${superseded ? "superseded" : ""}`,
    h(
      "header",
      h("h3", question),
      superseded && h("span.pill.neutral", "corrected"),
      confidencePill,
      h("code.muted", { title: type }, id),
      page.isOpen && !superseded && h("button", label, "Correct"),
    ),
    h("p.text.chosen.scrollable", renderInlineCode(chosen)),
    rationale && h("p.text.muted", renderInlineCode(rationale)),
    alternatives.length &&
      h(
        "p.muted",
        "Not chosen: ",
        alternatives.map((alternative) => h("span.alternative", renderInlineCode(alternative))),
      ),
  );
}

function openCorrectionDialog(page, { id, question, chosen }) {
  const path = `/decisions/${id}`;
  const previewPanel = h(".notice.neutral", h("p.muted", "Loading the revert preview…"));
  const submit = ({ mode, guidance }) =>
    page.postAction("correct", { mode, guidance }, "Corrected. The plan is resuming.", path);
  const onchange = (event) => (previewPanel.hidden = event.target.value !== "revert");
  const createModeChoice = (value, ...label) =>
    createChoice({ type: "radio", name: "mode", value, onchange, checked: value === "revert" }, ...label);
  openDialog(
    { title: "Correct this decision", submitLabel: "Correct and resume", busyText: "Correcting…", submit },
    h("p", h("span.muted", `${question} `), chosen.slice(0, 300)),
    createField("What it should do instead", h("textarea", { name: "guidance", rows: 3, required: true })),
    createModeChoice("revert", h("b", "Revert"), ": undo the work since this decision, and redo it"),
    createModeChoice("append", h("b", "Append"), ": keep all the work, and add a fix"),
    previewPanel,
  );
  getJson(`${path}/preview`).then(
    (preview) => setChildren(previewPanel, renderRevertPreview(preview)),
    (error) => setChildren(previewPanel, renderError(error)),
  );
}

function renderRevertPreview({ commits, decisions, files, subplans, guidance }) {
  const otherEffects = [
    subplans.length && formatCount(subplans.length, "subplan"),
    guidance.length && "the guidance given since",
  ].filter(Boolean);
  return [
    h("h2", `This undoes ${formatCount(commits.length, "commit")} and ${formatCount(decisions.length, "decision")}`),
    commits.length &&
      h(
        "ul.scrollable",
        commits.map(({ commit, subject }) => h("li", h("code", commit.slice(0, 8)), ` ${subject}`)),
      ),
    h(
      "p.muted",
      `${formatCount(files.length, "file")} will change.`,
      otherEffects.length && ` It also undoes ${otherEffects.join(" and ")}.`,
    ),
  ];
}
