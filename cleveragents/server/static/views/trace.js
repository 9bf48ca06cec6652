// The Trace tab: a live log of the plan's events.

import { subscribeToEvents } from "../api.js";
import { h, renderError, renderInlineCode, setChildren } from "../dom.js";

const MAIN_ARGUMENTS = ["command", "pattern", "path", "source", "glob", "status", "question", "summary"];
const ROWS_PER_BLOCK = 100; // the browser lays out only the blocks that are in view

export function createTraceView(page) {
  const [list, footer, errorArea] = [h(".trace", { role: "log", "aria-live": "off" }), h("p.empty"), h("div")];
  const resultHandlers = new Map();
  const openedAt = Date.now();

  function appendEvent(event) {
    if (event.type === "tool_result") return resultHandlers.get(`${event.aside} ${event.message.call_id}`)?.(event);
    if (event.type === "rewound") list.querySelectorAll(".event").forEach((eventRow) => markIfUndone(eventRow, event));
    const description = describeEvent(event);
    if (!description) return;
    const element = renderRow(event, description);
    if (event.type === "tool_call") {
      resultHandlers.set(`${event.aside} ${event.call_id}`, ({ message }) => {
        description.details += `\n\n${message.text}`;
        element.classList.replace("active", message.failed ? "failure" : "neutral");
        if (element.open) element.lastChild.replaceWith(h("pre", description.details));
      });
    }
    if (!list.lastChild || list.lastChild.childElementCount === ROWS_PER_BLOCK) list.append(h(".block"));
    list.lastChild.append(element);
  }

  function update() {
    const isRunning = page.plan.processing_state === "processing";
    footer.classList.toggle("busy", isRunning);
    setChildren(
      footer,
      isRunning
        ? "Running"
        : !list.firstChild && "No trace is available. It is stored on the machine that ran the plan.",
    );
  }

  const onEvents = (events) => {
    const main = document.getElementById("plan");
    const isAtEnd = list.isConnected && main.scrollHeight - main.scrollTop - main.clientHeight < 60;
    for (const { data } of events) appendEvent(data);
    update();
    if (isAtEnd && events[0].data.time * 1000 > openedAt) footer.scrollIntoView({ block: "end" });
  };
  const onError = (error) => setChildren(errorArea, error?.code === "bad_journal" && renderError(error));
  subscribeToEvents(`/runs/${page.plan.id}/events?stay=true`, page.signal, onEvents, onError);
  return { element: h("div", list, errorArea, footer), update };
}

function markIfUndone(element, rewound) {
  if (Number(element.dataset.seq) >= rewound.undoes[0]) element.classList.add("undone");
}

function renderRow(event, description) {
  const timestamp = new Date(event.time * 1000).toLocaleTimeString("en", { hourCycle: "h23" });
  const cells = [
    h("span.timestamp", timestamp),
    h("span.event-type", description.kind),
    h("span.description", event.aside && h("span.pill.neutral", event.aside), description.text),
  ];
  const selector = `.event.${description.tone ?? "neutral"}.${event.undone ? "undone" : ""}`;
  if (!description.details) return h(selector, { "data-seq": event.seq }, h(".cells", cells));
  const ontoggle = () => element.open && element.lastChild.replaceWith(h("pre", description.details));
  const element = h(`details${selector}`, { "data-seq": event.seq, ontoggle }, h("summary.cells", cells), h("pre"));
  return element;
}

/** Return `{kind, text, tone, details}` for `event`, or a falsy value to omit it. `details` is shown on expansion. */
function describeEvent(event) {
  const summarizeText = (text) =>
    text.length > 300 || text.includes("\n") ? { text: text.split("\n")[0].slice(0, 300), details: text } : { text };
  switch (event.type) {
    case "started":
      return { kind: "started", text: `From ${event.base.slice(0, 10)}` };
    case "state":
      return { kind: event.phase, text: event.state, tone: "phase" };
    case "prompt":
      return { kind: "prompt", ...summarizeText(event.message.text) };
    case "reply":
      return (
        event.message.text.trim() && {
          kind: "reply",
          text: h("span.text", renderInlineCode(event.message.text.trim())),
        }
      );
    case "tool_call": {
      const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));
      const mainArgument = MAIN_ARGUMENTS.map((name) => event.arguments[name]).find(Boolean) ?? "";
      const argumentLines = Object.entries(event.arguments).map(([name, value]) => `${name}: ${formatValue(value)}`);
      return {
        kind: event.tool,
        text: h("code", formatValue(mainArgument).slice(0, 200)),
        tone: "active",
        details: argumentLines.join("\n") || "No arguments.",
      };
    }
    case "commit":
      return { kind: "commit", text: [h("code", event.commit.slice(0, 8)), ` ${event.subject}`], tone: "done" };
    case "check": {
      const text = [
        h("code", event.name),
        event.on_base && " on the base commit",
        event.passed ? " passed" : ` failed: ${event.how}`,
      ];
      return { kind: "check", text, tone: event.passed ? "success" : "failure", details: event.output };
    }
    case "question":
      return { kind: "question", ...summarizeText(event.text), tone: "warning" };
    case "answer":
      return {
        kind: event.approved ? "approved" : "denied",
        text: event.reason,
        tone: event.approved ? "success" : "failure",
      };
    case "note":
    case "retry":
    case "stopped":
      return { kind: event.type, ...summarizeText(event.text ?? event.reason), tone: "warning" };
    case "applied":
    case "reverted":
      return { kind: event.type, text: `On ${event.target} as ${event.commit.slice(0, 10)}`, tone: "done" };
    case "decision":
      return { kind: "decision", ...summarizeText(`${event.made.question} ${event.made.chosen}`) };
    case "estimate":
      return { kind: "estimate", ...summarizeText(event.text) };
    case "subplan":
      return event.news && { kind: "subplan", ...summarizeText(event.news), tone: "done" };
    case "rewound":
      return { kind: "rewound", text: `To ${event.to.slice(0, 10)}`, tone: "warning" };
    case "sandbox":
      return { kind: "sandbox", text: event.backend + (event.network ? ", with network access" : "") };
    case "conversation":
    case "checking":
    case "denied":
    case "restored":
      return null;
  }
  const { type, time, seq, undone, ...rest } = event;
  return { kind: type.replaceAll("_", " "), ...summarizeText(JSON.stringify(rest)) };
}
