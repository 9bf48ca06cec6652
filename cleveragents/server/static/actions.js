// User actions on a plan: their buttons, forms and dialogs.

import { postJson } from "./api.js";
import { createChoice, createField, createForm, h, openDialog, renderInlineCode } from "./dom.js";
import { formatCount, formatShortId, getPlanUrl, renderDiffstat } from "./format.js";

const MAX_FLAGS = 20;

const createTextarea = (name, attributes = {}) => h("textarea", { name, rows: 3, required: true, ...attributes });
const createButton = (label, onclick, key, variant = "") =>
  h(`button.${variant}`, { type: "button", onclick, "data-key": key }, label);

export function openNewPlanDialog() {
  const submit = async ({ goal, checks }) => {
    const plan = await postJson("/plans", { goal, checks: checks.split("\n").filter((line) => line.trim()) });
    location.hash = getPlanUrl(plan.id);
  };
  openDialog(
    { title: "New plan", submitLabel: "Start", busyText: "Starting…", submit },
    createField("Goal", createTextarea("goal", { rows: 5 })),
    createField(
      "Commands that must pass, one per line",
      createTextarea("checks", { rows: 2, required: false, class: "mono" }),
    ),
  );
}

/** Return the action buttons for the plan's current state. */
export function renderActionButtons(page) {
  const { plan } = page;
  if (!page.isOpen) return [];
  const isRunning = plan.processing_state === "processing";
  const createHandler = (action, message) => () =>
    page.postAction(action, {}, message).catch((error) => page.showError(error));
  const canResume = ["resume", "repair"].includes(plan.needs) || plan.processing_state === "queued";
  const canApply = !isRunning && plan.changes.length && !plan.parent;
  return [
    createButton("Cancel plan", () => openCancelDialog(page), "x", "quiet"),
    createButton("Send guidance", () => openGuidanceDialog(page), "g"),
    isRunning && createButton("Pause", createHandler("pause", "Paused.")),
    canResume && createButton("Resume", createHandler("resume", "Resumed."), null, "primary"),
    canApply &&
      createButton(
        "Apply",
        () => openApplyDialog(page),
        !plan.question && "a",
        plan.needs === "review" ? "primary" : "",
      ),
  ];
}

/** Return a notice of why the plan stopped, with a form if it needs an approval or an answer. */
export function renderPendingAction(page) {
  const { question, needs, reason, id } = page.plan;
  if (question) return renderApprovalForm(page, question);
  if (needs === "answer") {
    const submit = ({ text }) => page.postAction("prompt", { text }, "Answer sent.");
    const controls = [
      createTextarea("text", { rows: 2, "aria-label": "Your answer" }),
      h(".buttons", h("button.primary", "Answer")),
    ];
    return createForm(
      ".notice.warning",
      submit,
      h("h2", "Waiting for your answer"),
      h("p.text", renderInlineCode(reason)),
      controls,
    );
  }
  if (needs === "conflict") {
    const hint = `Resolve them in \`cleveragents plan path ${formatShortId(id)}\`, or with \`cleveragents plan apply ${formatShortId(id)} --resolve agent\`.`;
    return h(
      ".notice.failure",
      h("h2", "It conflicts with its target"),
      h("p.text", reason),
      h("p", renderInlineCode(hint)),
    );
  }
  const tone = { repair: "failure", resume: "warning" }[needs] ?? "neutral";
  return (
    reason &&
    h(
      `.notice.${tone}`,
      h("h2", page.isOpen ? "Why it stopped" : "Why it was closed"),
      h("p.text", renderInlineCode(reason)),
    )
  );
}

function renderApprovalForm(page, { request: requestId, text, topic }) {
  const submit = ({ answer, reason }) =>
    answer === "deny"
      ? page.postAction("deny", { request: requestId, reason }, "Denied. The plan is resuming.")
      : page.postAction("approve", { request: requestId, always: answer === "always" }, "Approved.");
  const createAnswerButton = (value, label, attributes = {}) =>
    h("button", { name: "answer", value, ...attributes }, label);
  const denyButton = createAnswerButton("deny", "Deny");
  // By default, Enter in the reason field would click the form's first button, which is Approve.
  const onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    event.stopPropagation();
    denyButton.click();
  };
  return createForm(
    ".notice.warning",
    submit,
    h("h2", "Waiting for your approval"),
    h("pre", { tabindex: 0 }, text),
    h(
      ".buttons",
      createAnswerButton("once", "Approve", { class: "primary", "data-key": "a" }),
      createAnswerButton("always", `Always, for ${topic}`),
      h("input", {
        name: "reason",
        placeholder: "Reason, sent to the agent",
        "aria-label": "Denial reason",
        onkeydown,
      }),
      denyButton,
    ),
  );
}

function openApplyDialog(page) {
  const { plan, displayedChanges } = page;
  const submit = ({ yes, squash }) =>
    page.postAction(
      "apply",
      { revision: displayedChanges.revision, yes: Boolean(yes), squash: Boolean(squash) },
      `Applied to ${plan.target}.`,
    );
  const flags = plan.flags.length && [
    h(".notice.warning", h("h2", "This plan"), renderFlagList(plan.flags)),
    createChoice({ type: "checkbox", name: "yes", required: true }, "I have reviewed the flags"),
  ];
  const busyText = "Applying. If the target has moved, the checks run again first…";
  const element = openDialog(
    { title: `Apply to ${plan.target ?? "the current branch"}?`, submitLabel: "Apply", busyText, submit },
    h("p", plan.title),
    h("p.muted", `${formatCount(displayedChanges.files.length, "file")} `, renderDiffstat(displayedChanges.files)),
    flags,
    createChoice({ type: "checkbox", name: "squash" }, "Squash it into one commit"),
  );
  element.querySelector(flags ? "[name=yes]" : ".primary").focus();
}

export function renderFlagList(flags) {
  const items = flags.slice(0, MAX_FLAGS).map((flag) => h("li", flag));
  const omittedCount = flags.length - items.length;
  return h("ul.flags", items, omittedCount && h("li", `and ${formatCount(omittedCount, "more flag")}`));
}

function openCancelDialog(page) {
  const submit = ({ reason }) => page.postAction("cancel", { reason }, "Cancelled.");
  openDialog(
    { title: "Cancel this plan?", submitLabel: "Cancel plan", variant: "danger", submit },
    h("p", "It cannot be opened again. Its branch stays, with every commit."),
    createField("Cancellation reason", h("input", { name: "reason", autocomplete: "off" })),
  );
}

export function openGuidanceDialog(page) {
  const comments = [...page.drafts.values()];
  const submit = async ({ text }) => {
    await page.postAction("prompt", { text, comments }, "Guidance sent.");
    page.discardDrafts();
  };
  const isRunning = page.plan.processing_state === "processing";
  const label = isRunning ? "The agent receives this at its next turn." : "The agent resumes with this guidance.";
  const items = comments.map(({ path, line, text }) => h("li", h("code", `${path}:${line}`), ` ${text}`));
  openDialog(
    { title: "Send guidance", submitLabel: "Send", submit },
    items.length && h("ul.comments", items),
    createField(label, createTextarea("text", { rows: 4, required: !comments.length })),
  );
}
