"""The description of a pull request."""

from cleveragents.git.forge.sanitize import GENERATED_END_MARKER, GENERATED_MARKER, sanitize_markdown
from cleveragents.git.objects import FILE_MODE, TREE_MODE, ObjectStore
from cleveragents.plans.record import PlanRecord
from cleveragents.plans.summary import PlanDetails
from cleveragents.tools.text import truncate_middle

TEMPLATE_DIRECTORIES = (".github", ".gitea", ".forgejo", "docs", "")
MAX_DESCRIPTION_CHARS = 60_000  # GitHub's limit is 65,536


def build_description(record: PlanRecord, details: PlanDetails, template: str) -> str:
    def format_section(title: str, lines: list[str]) -> str:
        bullets = "\n".join(f"- {sanitize_markdown(' '.join(line.split()))}" for line in lines[:50])
        return f"### {title}\n\n{bullets}" if lines else ""

    verdicts = {True: "passed", False: "failed", None: "not run"}
    statuses = [(check, "waived" if check["waived"] else verdicts[check["passed"]]) for check in details["checks"]]
    checks = [f"{check['name']}: {status}" for check, status in statuses if not check["skipped"]]
    active_decisions = [decision for decision in record.decisions if decision.commit and not decision.superseded]
    decisions = [f"{item.question} {item.chosen.rstrip('.')}. {item.rationale}" for item in active_decisions]
    usage, summary = record.usage, sanitize_markdown(truncate_middle(record.summary, 6000))
    cost = "no known price" if usage.cost_usd is None else f"${usage.cost_usd:.2f}"
    parts = [
        f"### Goal\n\n{sanitize_markdown(truncate_middle(record.goal, 6000))}",
        f"### Summary\n\n{summary}" if record.summary else f"This plan is {details['processing_state']}.",
        format_section("Needs a look", [f"This plan {flag}" for flag in details["flags"]]),
        format_section("Checks", checks or ["None were set."]),
        format_section("Decisions", decisions),
        f"{sanitize_markdown(record.execution_actor)}: {usage.input_tokens + usage.output_tokens:,} tokens, {cost}.",
        f"The plan is in `{details['file']}`.",
    ]
    body = truncate_middle("\n\n".join(filter(None, parts)), MAX_DESCRIPTION_CHARS - len(template))
    issue_reference = f"Closes #{record.issue}" if record.issue else ""
    return "\n\n".join(filter(None, [GENERATED_MARKER, body, issue_reference, GENERATED_END_MARKER, template]))


def read_template(objects: ObjectStore, tree: str) -> str:
    """Return the pull request template in `tree`, which the user fills in, or an empty string."""
    for directory in TEMPLATE_DIRECTORIES:
        entry = objects.get_entry(tree, directory) if directory else None
        if directory and not (entry and entry.mode == TREE_MODE):
            continue
        for name, child in objects.iter_entries(entry.id if entry else tree):
            if name.lower() == "pull_request_template.md" and child.mode == FILE_MODE:
                text = objects.read_object(child.id).decode("utf-8-sig", errors="replace")
                return text.replace("\r\n", "\n").strip()[:20_000]
    return ""
