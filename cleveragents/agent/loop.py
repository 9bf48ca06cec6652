"""The goal loop: rounds of model calls, until the work is verified or must wait for the user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cleveragents.agent import prompts, repo_overview
from cleveragents.agent.context import (
    AgentReport,
    VerificationResult,
    VerifyCallback,
    begin_repair,
    create_blocked_error,
)
from cleveragents.agent.conversation import Conversation
from cleveragents.core.errors import StuckError
from cleveragents.tools.workspace import AccessMode

MAX_REMINDERS = 2


@dataclass
class ModelAgent:
    conversation: Conversation
    _last_failure: VerificationResult | None = None  # cleared when the work passes

    def __post_init__(self) -> None:
        self.context, self.state = self.conversation.context, self.conversation.state

    def create_strategy(self) -> None:
        self._run_until_strategy(previous_strategy=None)

    def apply_strategy_guidance(self) -> None:
        """Request a new strategy after the user has answered the current one with guidance."""
        strategy = self.state.strategy
        while self.state.pending_calls:
            self.conversation.tool_executor.execute_call(self.state.pending_calls[0])
        self.conversation.add_prompt(prompts.render_prompt("rethink"))
        self._run_until_strategy(previous_strategy=strategy)

    def revise_strategy(self, failure: VerificationResult) -> None:
        """Return to Strategize after repairs have not fixed `failure`."""
        with self.context.workspace.restrict_access(AccessMode.STRATEGIZE):
            status = self.conversation.render_task_status()
            self.conversation.add_prompt(prompts.render_prompt("revise", problems=failure.problems, standing=status))
            with self._raise_failure_if_stuck():
                self._run_until_strategy(previous_strategy=self.state.strategy)

    def execute_task(self, verify: VerifyCallback) -> AgentReport:
        state, workspace, start_tree = self.state, self.context.workspace, self.context.start_tree
        with self._raise_failure_if_stuck():
            while True:
                snapshot = self._snapshot_state()
                self._run_round()
                if not (report := state.report) or report["status"] != "done":
                    self._prompt_next_round(snapshot)
                elif (verification := verify(report)).problems:
                    self._last_failure = verification
                    begin_repair(self.context.limits, verification)
                    self._prompt_next_round(snapshot, verification.problems)
                elif self.context.has_guidance():
                    self._last_failure = None  # guidance arrived during verification; the next round reads it
                elif verification.is_conclusive or state.reviewed_tree == workspace.code_tree:
                    return report
                else:
                    self._last_failure = None
                    diff = "" if workspace.is_read_only else repo_overview.render_diff(workspace, start_tree)
                    review_prompt = prompts.render_prompt("review", diff=diff)
                    self._prompt_next_round(snapshot, review_prompt, reviewed_tree=workspace.code_tree)

    def run_once(self) -> AgentReport:
        """Return the agent's report. Accept a plain reply at once for the "answer" prompt, and else after reminders."""
        for reminder_count in range(MAX_REMINDERS + 1):
            self._run_round()
            if self.state.report or self.context.task.prompt_name == "answer" or reminder_count == MAX_REMINDERS:
                break
            self.conversation.add_prompt(prompts.render_prompt(self.context.task.prompt_name))
        return self.state.report or {"status": "done", "summary": self.state.messages[-1]["text"], "evidence": []}

    def _run_until_strategy(self, previous_strategy: object) -> None:
        def is_submitted() -> bool:
            return self.state.strategy is not previous_strategy

        while not is_submitted():
            snapshot = self._snapshot_state()
            self._run_round(should_stop=is_submitted)
            if not is_submitted():
                self._prompt_next_round(snapshot)

    def _run_round(self, should_stop: Callable[[], bool] = bool) -> None:
        conversation, state, tool_executor = self.conversation, self.state, self.conversation.tool_executor
        while True:
            while state.pending_calls:
                tool_executor.execute_call(state.pending_calls[0])
                if should_stop():
                    return
            for guidance in self.context.take_guidance():
                conversation.add_prompt(prompts.render_prompt("guidance", text=guidance))
            if state.is_round_over:
                return
            self.context.limits.check_repeats(tool_executor.repeat_count)
            conversation.request_reply()

    def _prompt_next_round(self, old_snapshot: object, feedback: str = "", reviewed_tree: str | None = None) -> None:
        state = self.state
        status = state.report["status"] if state.report else "stopped"
        if state.report and status == "blocked":
            raise create_blocked_error("The agent", state.report)
        self.context.limits.record_round(has_changed=self._snapshot_state() != old_snapshot)
        if not feedback and state.reviewed_tree == self.context.workspace.code_tree:
            reviewed_tree = state.reviewed_tree  # only an edit invalidates the review
        text = f"{feedback or prompts.render_prompt(f'after_{status}')}\n\n{self.conversation.render_task_status()}"
        self.conversation.add_prompt(text, reviewed_tree=reviewed_tree)

    @contextmanager
    def _raise_failure_if_stuck(self) -> Iterator[None]:
        """Replace a `StuckError` with the error of the last failed verification, which is the underlying cause."""
        try:
            yield
        except StuckError:
            if self._last_failure and self._last_failure.final_error:
                raise self._last_failure.final_error from None
            raise

    def _snapshot_state(self) -> object:
        return self.context.workspace.code_tree, self.state.todos, self.state.strategy
