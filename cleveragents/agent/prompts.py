"""Rendering of the prompts in templates/prompts/."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from string import Template
from typing import Any

from cleveragents.agent.state import AgentState
from cleveragents.core import files
from cleveragents.providers.protocol import Image

MAX_RESTATED_GOAL_CHARS = 1500  # a longer goal is restated by reference


@dataclass
class TaskSpec:
    goal: str
    definition_of_done: str
    invariants: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    guidance: list[str] = field(default_factory=list)
    directory: str = ""  # the user's working directory
    attachments: dict[str, str] = field(default_factory=dict)
    images: list[Image] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)  # the action's arguments
    requirements: list[str] = field(default_factory=list)  # additional conditions on the result
    prompt_name: str = ""  # the prompt for work that has no phases, such as "answer" or "verdict"

    def render_attachments(self) -> list[str]:
        return [render_prompt("attachment", name=name, text=text) for name, text in self.attachments.items()]


def render_prompt(name: str, /, **values: object) -> str:
    """Render the prompt `name`, omitting each paragraph that uses an empty value."""
    paragraphs = (part for part in _load_paragraphs(name) if all(values[key] for key in part.get_identifiers()))
    return "\n\n".join(part.substitute(values) for part in paragraphs)


def format_bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def render_task_status(task: TaskSpec, state: AgentState, phase: str, full_goal: bool = False) -> str:
    """Render the goal, guidance, completion criteria and todos, followed by the prompt for `phase`."""
    goal = task.goal
    if len(goal) > MAX_RESTATED_GOAL_CHARS and not full_goal:
        goal = render_prompt("long_goal", start=goal[:300])
    return render_prompt(
        "standing",
        goal=goal,
        guidance=format_bullets(task.guidance),
        definition_of_done=task.definition_of_done,
        invariants=format_bullets(task.invariants),
        checks=format_bullets(task.checks),
        todos=format_bullets(f"[{todo['status']}] {todo['content']}" for todo in state.todos),
        terms=format_bullets(task.requirements),
        phase=phase and render_prompt(phase),
    )


@cache
def _load_paragraphs(name: str) -> list[Template]:
    text = (files.TEMPLATES_DIR / "prompts" / f"{name}.md").read_text(encoding="utf-8")
    return [Template(part) for part in text.strip().split("\n\n")]
